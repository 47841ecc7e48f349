#pragma once

#include "policy/heaps.h"

namespace ucmd {

// Puts each resident block in one of several queues, and finds a queue's evictable block of the
// lowest rank. Only leaves are kept in order, so ranking the inside of a prefix costs one write.
class LeafQueues {
 public:
  LeafQueues(const BlockIndex& index, size_t queues) : index_(index), leaves_(queues) {}

  size_t queue_of(BlockId block) const { return places_[block].queue; }

  void place(BlockId block, size_t queue, uint64_t rank) {
    if (block >= places_.size()) places_.resize(index_.id_limit());
    remove(block);
    places_[block] = {rank, static_cast<uint8_t>(queue)};
    if (index_[block].evictable()) became_evictable(block);
  }
  void remove(BlockId block) { leaves_.erase(queue_of(block), block); }
  void became_evictable(BlockId block) { leaves_.set(queue_of(block), block, places_[block].rank); }

  BlockId lowest(size_t queue) {
    BlockId block;
    while ((block = leaves_.top(queue)) != kNone && !index_[block].evictable()) remove(block);
    return block;
  }

 private:
  struct [[gnu::packed]] Place {
    uint64_t rank;
    uint8_t queue;
  };

  const BlockIndex& index_;
  HugeVector<Place> places_;
  Heaps leaves_;
};

}  // namespace ucmd
