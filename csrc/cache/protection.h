#pragma once

#include "cache/request_table.h"

namespace ucmd {

// Keeps a store from evicting what its own request has just stored, in another group or shard.
//
// That ends when another request stores: from then on the policy ranks the blocks, which gave more
// hits than sheltering every prompt that is under way. Only the blocks of an essential store are
// kept for longer. All of it gives way when nothing else can be evicted.
class Protection {
 public:
  Protection(Tier& dram, RequestTable& table, const Duration& lifetime)
      : dram_(dram), table_(table), lifetime_(lifetime) {}

  // Call before each grant of a store, with its request if it has one.
  void storing(OpenRequest* request);
  // `linked` says that the blocks are of full attention, where the last keeps those before it.
  void keep(OpenRequest& request, std::span<const BlockId> blocks, bool linked, Time now);
  void drop(OpenRequest& request);

  // Lets go of the blocks of the request that has been idle longest. Returns false if there is
  // none.
  bool give_way();
  // Returns when to call again.
  Time expire(Time now);

 private:
  void turn_to(uint32_t slot);
  void release(std::vector<BlockId>& blocks);
  void unclaim_released();

  Tier& dram_;
  RequestTable& table_;
  const Duration& lifetime_;
  Links links_;
  List protected_;  // Soonest deadline first.
  uint32_t storing_ = kNone;
  // Ending a claim can remove a block from the index, so that waits until no lookup has its id.
  std::vector<BlockId> released_;
};

}  // namespace ucmd
