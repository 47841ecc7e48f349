#pragma once

#include <map>

#include "cache/tier.h"
#include "common/blocking_queue.h"
#include "tiering/job.h"

namespace ucmd {

// Drives are numbered from 0, and shared stores from kFirstStore. A number is given again once its
// backend has been removed.
using BackendId = uint8_t;
constexpr BackendId kNowhere = UINT8_MAX;
constexpr size_t kMaxDrives = 64;
constexpr size_t kMaxStores = 8;
constexpr BackendId kFirstStore = kMaxDrives;

// One entry on its way to or from a backend. The job pins its entries and claims its blocks.
struct Move {
  EntryId dram_entry;
  BlockId dram_block = kNone;  // Only a read claims one: a slow write must not keep a prefix.
  EntryId drive_entry = kNone;
  BlockId drive_block = kNone;
  bool purged = false;  // Its namespace was purged meanwhile, so its bytes are of no use.
};

// A job, as the ring thread remembers it.
struct RunningJob {
  JobKind kind;
  BackendId backend;
  uint64_t subject = 0;  // The probe that asks, or a write's place in its queue.
  uint64_t round = 0;    // Of that probe.
  std::vector<Move> moves{};
  uint64_t blocks = 0;
  uint64_t bytes = 0;  // Of DRAM's pages.
  Time started{};
};

struct BackendCounts {
  uint64_t read_entries = 0;
  uint64_t read_bytes = 0;
  uint64_t written_entries = 0;
  uint64_t written_bytes = 0;
  uint64_t damaged_entries = 0;
};

// The daemon's health state machine sets the first four. The core only obeys them.
struct Backend {
  bool readable = false;
  bool accepts_writes = false;
  bool resting = false;  // It takes no writes, but will in a moment, so durable stores wait.
  Owners owner = 0;  // Its worker's bit, so that the next daemon leaves the worker's pages alone.
  uint64_t write_allowance = UINT64_MAX;  // In bytes.
  bool present = false;
  BackendCounts counts;
  BlockingQueue<Job> jobs;  // The only member that another thread touches.

  std::array<size_t, kJobKinds> running{};
  std::array<uint64_t, kJobKinds> running_bytes{};
  std::array<uint64_t, kJobKinds> job_bytes{};

  bool writable() const { return accepts_writes && write_allowance > 0; }
};

// The backends, and the jobs that are running on them. A backend's jobs pin only a small share of
// DRAM, so one that hangs takes little with it.
class Backends {
 public:
  static constexpr size_t kIds = kMaxDrives + kMaxStores;

  explicit Backends(Tier& dram) : dram_(dram), backends_(kIds) {}

  // One that goes must have been abandoned.
  void set_present(BackendId id, bool present);
  std::span<const BackendId> drives() const { return drives_; }
  std::span<const BackendId> stores() const { return stores_; }
  // With those that have been removed, whose queues may have yet to empty.
  std::span<const BackendId> ever_present() const { return ever_present_; }
  static bool is_drive(BackendId id) { return id < kFirstStore; }
  Backend& operator[](size_t id) { return backends_.at(id); }
  const Backend& operator[](size_t id) const { return backends_[id]; }

  bool can_launch(BackendId id, JobKind kind) const;
  bool is_full(const RunningJob& job) const;
  void launch(RunningJob running, Job job, Time now);
  // Takes a job off the books. Its moves are the caller's to end.
  std::optional<RunningJob> land(uint64_t id, Time now);
  uint64_t next_job() const { return next_job_; }
  std::map<uint64_t, RunningJob>& running() { return running_; }  // Oldest first.

 private:
  uint64_t most_running_bytes(JobKind kind) const;

  Tier& dram_;
  std::vector<BackendId> drives_, stores_, ever_present_;
  std::vector<Backend> backends_;
  std::map<uint64_t, RunningJob> running_;
  uint64_t next_job_ = 0;
};

}  // namespace ucmd
