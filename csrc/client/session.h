#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "client/channel.h"
#include "client/gather.h"

namespace ucmd {

// A GPU pool as one of this process's devices sees it.
struct PoolView {
  Place place;
  int device;
  bool home;
  uint64_t address;
  uint64_t bytes;
};

// The memory that transfers may touch. A transfer keeps the routes that it began with.
struct Routes {
  std::shared_ptr<Mapping> arena;
  std::vector<PoolView> pools;
};

struct MatchResult {
  uint32_t present;  // See Reply, as for the next.
  uint32_t admitted;
  uint32_t longest;
  uint64_t hold;
  std::vector<std::byte> usable;  // See Matcher::usable. For a kLocate, its BlockTier.
  bool pending;                   // Only with kPolling, or for a kPrefetch.
};

// One attachment to one daemon, as the client sees it. Calls throw Unanswered.
class Session {
 public:
  Session(std::shared_ptr<Mapping> arena, uint32_t page_bytes, int rings_descriptor,
          int doorbell_descriptor, Duration timeout);

  uint32_t page_bytes() const { return page_bytes_; }
  Duration timeout() const { return channel_.timeout(); }
  bool has_stores() const { return channel_.has_stores(); }
  ArenaSize arena() const { return channel_.arena(); }
  // In blocks. Loading one that another namespace stored may pin it for every shard.
  uint64_t layer_wise_limit(const NamespaceSpec& space) const;
  void wake_daemon() { channel_.wake_daemon(); }
  bool hung_up() const { return channel_.hung_up(); }
  Duration hold_lifetime() const { return channel_.hold_lifetime(); }

  // Read it before a call. If the verdict is kPending, ask again once it has changed.
  uint16_t progress() const { return channel_.progress().load(); }
  // A sleep ends at once if there was progress, or an interruption, since its mark was read.
  uint32_t sleep_mark() const { return channel_.progress().load(); }
  void sleep(uint32_t mark, Duration longest) { futex_wait(channel_.progress(), mark, longest); }
  void interrupt_sleep();

  // A namespace opens at its first use, or with this.
  void open(const NamespaceSpec& space);
  // Closes every other namespace. It never waits, so it may leave some for the next call.
  void close_all_but(const std::unordered_set<Hash, HashHasher>& digests);

  // `request` has all but the namespace of a kMatch, or of another operation on a prefix.
  MatchResult match(const NamespaceSpec& space, std::span<const Hash> keys, Request request,
                    const BeforeSleep& before_sleep = {});
  // Returns whether the shared stores are still being asked, after a nap of `patience` if they are.
  bool poll_stores(const NamespaceSpec& space, std::span<const Hash> keys, uint32_t start,
                   bool afresh, bool for_load, Duration patience, const BeforeSleep& before_sleep);
  // Asks once, and naps for `patience` if more is coming.
  MatchResult prefetch(const NamespaceSpec& space, std::span<const Hash> keys, Duration patience);
  bool renew(uint64_t hold);
  void drop_hold(uint64_t hold);
  void end_request(const NamespaceSpec& space, uint64_t request, uint32_t reply_tokens);
  // Sends a kAcquire or a kReserve, and sets its id. A grant that comes too late is released.
  Channel::Answer grant(const NamespaceSpec& space, Request& request, std::span<const Hash> keys);
  // How a shard reads what another namespace of its family has stored, or null if it cannot.
  std::shared_ptr<const Gather> gather(const NamespaceSpec& space, uint16_t group, uint16_t shard,
                                       const Hash& source);
  Reply commit(uint64_t grant);
  // Ends a grant with a kCommit or a kRelease, without waiting.
  void end_grant(Op op, uint64_t grant);

  // Null once the session is closed.
  std::shared_ptr<const Routes> routes() const;
  // These two return once no transfer uses the earlier routes.
  void set_pools(std::vector<PoolView> pools);
  void close();

  // How much of the arena, from its start, the CUDA driver has registered. It counts only in the
  // epoch in which that began.
  void set_registered(uint64_t bytes, uint32_t epoch);
  uint64_t registered_bytes() const {
    return registered_epoch_ == arena().epoch ? registered_bytes_.load() : 0;
  }

 private:
  uint32_t id_of(const NamespaceSpec& space, const BeforeSleep& before_sleep);
  void replace_routes(std::shared_ptr<const Routes> routes);

  uint32_t page_bytes_;
  Channel channel_;
  std::unordered_map<Hash, uint32_t, HashHasher> open_spaces_;  // These two: the channel's lock.
  uint64_t next_grant_ = 1;
  std::atomic<uint64_t> registered_bytes_ = 0;
  std::atomic<uint32_t> registered_epoch_ = 0;
  std::mutex gathers_mutex_;
  std::map<std::array<uint64_t, 6>, std::shared_ptr<const Gather>> gathers_;  // By the arguments.
  std::mutex replacing_;
  mutable std::mutex routes_mutex_;
  std::shared_ptr<const Routes> routes_;
};

}  // namespace ucmd
