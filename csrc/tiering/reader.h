#pragma once

#include <deque>

#include "tiering/locations.h"

namespace ucmd {

// Brings blocks from the backends into DRAM, head first and with all their shards: first those
// that a load is waiting for, then, within a share of DRAM, those that a lookup has found, and last
// those that only warm the cache, for a pin or `KVCache.prefetch`. Each backend has queues of its
// own, so none waits for another.
//
// A block that has arrived for a load is *fresh* until each of its shards has been loaded, or for
// as long as a hold would last. The policy does not evict a fresh block.
class Reader {
 public:
  enum Urgency : uint8_t { kDemand, kPrefetch, kWarm, kUrgencies };

  explicit Reader(Locations& locations);
  void set_lifetime(Duration lifetime) { lifetime_ = lifetime; }

  // Told of each block that has come from a shared store.
  std::function<void(BlockId, Time)> on_fetched;

  // Asks for a block, and returns whether some backend has it. `parent` may be null.
  bool want(const Namespace& space, size_t group, const Hash& key, const Hash* parent,
            Urgency urgency, Time now);
  // These take blocks of DRAM's index.
  // Each is for one of so many shards, since the namespace that loads a block may have other shards
  // than the one that stored it. The first makes it fresh.
  void expect_load(BlockId block, uint32_t shards, uint64_t bytes, Time now);
  void loaded(std::span<const BlockId> blocks, uint32_t shards);
  // Whether it is fresh and no shard has loaded it. One that is loaded at an uneven pace must not
  // hold up the shard that leads.
  bool awaited(BlockId block) const {
    const auto found = fresh_.find(block);
    return found != fresh_.end() && !found->second.begun;
  }
  // Ends its freshness.
  void let_go(BlockId block) {
    if (const auto found = fresh_.find(block); found != fresh_.end()) end_freshness(found);
  }
  // Whether it will arrive with no help from a load.
  bool coming(BlockId block) const;
  uint64_t prefetch_bytes() const;
  // The blocks of a prefix that may be read with kWarm. A longer one would evict its own head.
  size_t warm_length(const Namespace& space) const;

  // Launches a job on each backend that can take one. Returns when to call again.
  Time advance(Time now);
  void land(const RunningJob& job, const Outcome& outcome, Time now);

 private:
  struct PendingRead {
    BlockId block;  // Claimed.
    Time deadline;
  };
  struct Queue {
    std::array<std::deque<PendingRead>, kUrgencies> reads;
    Time retry_at{};  // After an error, or finding no room in DRAM.

    size_t size() const {
      return reads[kDemand].size() + reads[kPrefetch].size() + reads[kWarm].size();
    }
  };
  struct Mark {
    std::array<BackendId, kUrgencies> queued_on{kNowhere, kNowhere, kNowhere};
    BackendId reading = kNowhere;
    uint8_t failures = 0;
    bool for_load = false;  // Of the read that is running.
  };
  struct Fresh {
    double unloaded = 0;  // Its share.
    uint64_t bytes = 0;
    Time deadline{};
    bool begun = false;
  };
  using FreshBlocks = std::unordered_map<BlockId, Fresh>;

  void fill(RunningJob& running, Job& job, Urgency urgency, Time now);
  bool add_block(RunningJob& running, Job& job, BlockId block, Urgency urgency, Time now);
  void arrive(const Move& move, const Namespace& space, Time now);
  void retry(BackendId backend, const Move& move, Time now);
  FreshBlocks::iterator end_freshness(FreshBlocks::iterator block);

  Locations& at_;
  Tier& dram_;
  Duration lifetime_{};
  std::vector<Queue> queues_;  // By backend.
  HugeVector<Mark> marks_;     // By block.
  FreshBlocks fresh_;
  uint64_t fresh_bytes_ = 0;
  Time next_expiry_ = Time::max();
};

}  // namespace ucmd
