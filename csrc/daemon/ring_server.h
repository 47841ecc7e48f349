#pragma once

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "common/pauses.h"
#include "daemon/endpoint.h"
#include "daemon/idler.h"

namespace ucmd {

struct ClientStats {
  Traffic traffic;
  uint64_t held_bytes;
};

struct ServerStats {
  std::map<Place, TierStats> tiers;
  std::map<AttachmentId, ClientStats> clients;
  Traffic traffic;
  size_t holds;
  Latencies latencies;
  Duration longest_pause;
  size_t pins;
  uint64_t pinned_bytes;
  uint64_t pin_limit_bytes;
  std::map<std::string, uint64_t> quota_bytes{};  // In DRAM, by model as in Namespaces.
};

struct Purged {
  uint64_t dram_blocks = 0;
  uint64_t drive_blocks = 0;
  std::deque<EntryKey> entries{};
};

// The thread that owns the cache and serves every ring. It never takes the GIL, and shares no lock
// with a request: the methods below hand their work to it and wait.
class RingServer {
 public:
  explicit RingServer(const CacheOptions& options);
  ~RingServer();

  void configure(const CacheSettings& settings);
  void set_quotas(const std::vector<std::pair<std::string, double>>& quotas);
  // Tells the clients, those that come later too.
  void announce_arena(ArenaSize arena);
  // Makes one pass of a Relocation. Returns how many pages are still stranded.
  uint32_t relocate(std::byte* arena);
  // See Adoption. The first comes before any client.
  void adopt(Owners alive);
  void narrow_adoption(Owners alive);
  AttachmentId attach(int rings_descriptor, int doorbell_descriptor, Owners owner, bool counted);
  // Stops serving a client, and returns whether it still has a grant.
  bool hang_up(AttachmentId id);
  // Frees a client's pages. Only for one that can no longer touch them.
  void detach(AttachmentId id);
  void add_pool(Place place, const TierOptions& options);
  void disable_pool(Place place);
  // Between the first and the last, the blocks of the namespaces and of the salts do not move
  // between tiers. The second evicts them from DRAM and the drives, claimed or not, and also what
  // was stored before `cutoff`.
  void begin_purge(const std::vector<Hash>& digests, const std::vector<uint64_t>& salts);
  Purged evict_purged(bool list_entries, uint64_t cutoff);
  void end_purge(const std::vector<Hash>& digests);
  ServerStats stats();
  // Returns once the thread has answered.
  void ping();
  // What clients asked for since the last call, if that said to record.
  Recorder::Batch drain_recorder(bool keep_recording);
  // The clients that broke the protocol since the last call, with what they did.
  std::vector<std::pair<AttachmentId, std::string>> take_faults();

  // Runs `work(cache)` on the thread.
  template <typename Work>
  auto with_cache(Work work) {
    return run([&] { return work(cache_); });
  }
  // For the threads that relay a backend's jobs. The second waits for nothing.
  std::optional<Job> next_job(BackendId backend, Duration longest);
  void finish_job(uint64_t job, Outcome outcome);
  // Evicts a drive's blocks of these namespaces and salts. With no namespaces, it evicts all.
  uint64_t evict_from_drive(BackendId drive, const std::optional<std::vector<Hash>>& digests,
                            const std::vector<uint64_t>& salts);

 private:
  void post(std::function<void()> command);
  template <typename Work>
  std::invoke_result_t<Work> run(Work work) {
    auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
    auto result = task->get_future();
    post([task] { (*task)(); });
    return result.get();
  }
  // Evicts each block whose first entry is `doomed`, a slice at a time, and returns how many.
  uint64_t evict_where(Tier& tier, const Sweep::Doomed& doomed);
  void loop();
  bool serve_rings(Time now);
  void note_fault(AttachmentId id, const Endpoint& endpoint);
  void run_commands();
  void sleep_until(Time deadline);

  Cache cache_;
  std::map<AttachmentId, Endpoint> endpoints_;
  AttachmentId next_id_ = 0;
  ArenaSize arena_{};
  bool stopping_ = false;
  PauseMeter pauses_;
  std::once_flag tables_backed_;
  Idler idler_;
  Descriptor command_bell_;

  std::mutex mutex_;  // Guards the two vectors.
  std::vector<std::function<void()>> commands_;
  std::vector<std::pair<AttachmentId, std::string>> faults_;
  std::atomic<bool> has_commands_ = false;
  std::thread thread_;
};

}  // namespace ucmd
