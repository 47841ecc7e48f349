#pragma once

#include <map>

#include "cache/tier.h"
#include "lower/job.h"

namespace ucmd {

constexpr size_t kMaxVolumes = 64;
constexpr uint32_t kLowerPageBytes = 4096;

// One entry on its way between the tiers. Both blocks are claimed, and both entries lent.
struct Move {
  BlockId dram_block;
  BlockId lower_block;
  EntryId dram_entry;
  EntryId lower_entry;
};

// A job, as the ring thread remembers it.
struct Flight {
  Direction direction;
  uint8_t volume;
  std::vector<Move> moves{};
  uint64_t bytes = 0;   // Of DRAM's pages.
  uint64_t ticket = 0;  // For whoever launched it.
  Time started{};
  bool overdue = false;  // Nothing should wait for it any longer.

  bool full() const;
};

struct VolumeStats {
  uint64_t used_bytes = 0;
  uint64_t read_bytes = 0;
  uint64_t written_bytes = 0;
  uint64_t damaged_entries = 0;
  uint64_t write_allowance = 0;  // In bytes. It is 0 until the volume's rows are restored.
  bool failed = false;
  std::array<bool, 2> stalled{};  // By direction: a job is long overdue.
};

// The tier below DRAM: one index and one policy over the pages of several stores, and the jobs that
// are under way on them. All the shards of a block are on one volume.
class Volumes {
 public:
  Volumes(const TierOptions& options, Tier& dram);

  Tier& tier() { return tier_; }
  size_t size() const { return volumes_.size(); }
  VolumeStats& operator[](size_t volume) { return volumes_.at(volume).stats; }
  JobQueue& jobs(size_t volume, Direction direction) { return volumes_.at(volume).jobs[direction]; }
  uint8_t volume_of(BlockId block) const {
    return tier_.entries()[tier_.index()[block].first_entry].volume;
  }
  uint64_t& checksum(EntryId entry);

  // Whether the block has this many shards, on a volume that answers.
  bool has(BlockId block, uint32_t shards) const {
    if (block == kNone || tier_.index()[block].shards != shards) return false;
    return unreadable_ == 0 || readable(volume_of(block));
  }
  bool readable(size_t volume) const { return !(unreadable_ >> volume & 1); }
  bool writable(size_t volume) const;
  bool writing(size_t volume) const { return volumes_[volume].flights[kWriting] > 0; }
  bool can_launch(size_t volume, Direction direction) const;

  void add(Flight& flight, const Move& move);
  void launch(Flight flight, Time now);
  // Takes a flight off the books. Its moves are the caller's to publish, and then to `end`.
  Flight land(uint64_t job);
  void end(const Move& move);
  const std::map<uint64_t, Flight>& flights() const { return flights_; }
  uint64_t overdue_bytes(Direction direction) const { return overdue_bytes_[direction]; }

  void fail(size_t volume);
  // Notes which volumes have stalled. Returns when to look again.
  Time watch(Time now);

 private:
  struct Volume {
    VolumeStats stats;
    std::array<size_t, 2> flights{};
    std::array<JobQueue, 2> jobs;
  };

  Tier tier_;
  Tier& dram_;
  std::vector<Volume> volumes_;
  HugeVector<uint64_t> checksums_;      // By entry.
  std::map<uint64_t, Flight> flights_;  // Oldest first.
  std::array<uint64_t, 2> overdue_bytes_{};
  uint64_t next_job_ = 0;
  uint64_t unreadable_ = 0;  // A bit for each volume.
  Time next_watch_ = Time::max();
};

}  // namespace ucmd
