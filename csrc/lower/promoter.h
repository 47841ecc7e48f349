#pragma once

#include <deque>

#include "cache/namespaces.h"
#include "lower/volumes.h"

namespace ucmd {

// Brings blocks from the lower tier into DRAM: first those that a load is waiting for, and then,
// within a share of DRAM, those that a lookup has found.
//
// A block that has arrived is *fresh* until each of its shards has been acquired, or for as long as
// a hold would last. Nothing evicts a fresh block.
class Promoter {
 public:
  Promoter(Tier& dram, Volumes& volumes, Namespaces& namespaces, Duration lifetime);

  // Both take a block of the lower tier.
  void prefetch(BlockId block, Time now) { want(block, kPrefetch, now); }
  void demand(BlockId block, Time now) { want(block, kDemand, now); }
  // Both take blocks of DRAM.
  void acquired(std::span<const BlockId> blocks);
  bool fresh(BlockId block) const { return fresh_.contains(block); }

  // Launches a job on each volume that can take one. Returns when to call again.
  Time advance(Time now);
  void land(const Flight& flight, const Checksums& checksums, Time now);

 private:
  enum Urgency : uint8_t { kDemand, kPrefetch };

  struct Wish {
    BlockId block;  // Claimed.
    Time deadline;
  };
  struct Fresh {
    uint32_t shards = 0;
    uint64_t bytes = 0;
    Time deadline{};
  };
  using FreshBlocks = std::unordered_map<BlockId, Fresh>;

  void want(BlockId block, Urgency urgency, Time now);
  void fill(Flight& flight, Urgency urgency, Time now);
  bool add_block(Flight& flight, BlockId block);
  FreshBlocks::iterator end_freshness(FreshBlocks::iterator block);

  Tier& dram_;
  Volumes& volumes_;
  Tier& lower_;
  Namespaces& namespaces_;
  Duration lifetime_;
  std::vector<std::array<std::deque<Wish>, 2>> wishes_;  // By volume and urgency.
  std::vector<uint8_t> marks_;                           // By lower block: a bit per urgency.
  FreshBlocks fresh_;
  uint64_t unloaded_bytes_ = 0;  // Being read, or fresh.
  Time next_expiry_ = Time::max();
  Time retry_at_{};  // After finding no room in DRAM.
};

}  // namespace ucmd
