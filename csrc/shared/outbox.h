#pragma once

#include <deque>

#include "cache/namespaces.h"
#include "cache/tier.h"
#include "common/waiting.h"

namespace ucmd {

// The blocks of DRAM that each shared store is yet to be offered.
//
// Nothing here is claimed, so a slow store costs engines nothing: a block that is evicted before
// its turn is skipped.
class Outbox {
 public:
  struct Progress {
    uint64_t offered = 0;
    uint64_t taken = 0;
    uint64_t skipped = 0;
  };
  struct Parcel {
    std::vector<NamespaceSpec> spaces;
    std::vector<EntryKey> entries;
    uint64_t taken;  // The store's count, with these.
  };

  Outbox(size_t stores, Tier& dram, Namespaces& namespaces)
      : dram_(dram), namespaces_(namespaces), queues_(stores) {}

  void stored(std::span<const BlockId> blocks, Time now);
  void fetched(std::span<const BlockId> blocks, Time now);
  // Offers hits again now and then, or else a store would evict the heads that this host uses most.
  void hit(std::span<const BlockId> blocks, Time now);
  void offer_everything(size_t store);
  Parcel take(size_t store);
  Progress progress(size_t store) const { return queues_.at(store).progress; }
  // Any thread may call this one. Returns whether there is something to take.
  bool await(size_t store, Duration longest);

 private:
  struct Queue {
    std::deque<BlockId> blocks;  // An id that has been reused just offers another block.
    std::vector<bool> queued;
    Progress progress;
    std::atomic<uint32_t> filled = 0;  // A futex.
  };

  bool whole(BlockId block) const;
  uint32_t& offered_at(BlockId block);
  void offer(BlockId block, Time now);
  void push(Queue& queue, BlockId block);

  Tier& dram_;
  Namespaces& namespaces_;
  std::vector<Queue> queues_;
  std::vector<uint32_t> offered_at_;  // By block, in seconds.
};

}  // namespace ucmd
