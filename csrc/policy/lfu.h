#pragma once

#include "policy/ghosts.h"
#include "policy/leaf_queues.h"
#include "policy/policy.h"

namespace ucmd {

// Evicts the leaf with the fewest requests per byte, and among equals the least recently used. A
// block that comes back soon after its eviction resumes its count.
class Lfu final : public Policy {
 public:
  Lfu(const BlockIndex& index, const PolicyLimits& limits)
      : index_(index), limits_(limits), queue_(index, 1), counts_(limits.history_bytes) {}

  void requested(const Stretch& stretch) override;
  void added(BlockId block, uint64_t bytes) override;
  void grew(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override;
  void became_evictable(BlockId block) override { queue_.became_evictable(block); }
  BlockId victim() override { return queue_.lowest(0); }
  void resized(const PolicyLimits& limits) override {
    limits_ = limits;
    counts_.set_cap(limits.history_bytes);
  }
  uint64_t history_bytes() const override { return counts_.bytes(); }

 private:
  struct Usage {
    uint32_t requests;
    float bytes;
  };

  void rank(BlockId block);

  const BlockIndex& index_;
  PolicyLimits limits_;
  LeafQueues queue_;
  HugeVector<Usage> usage_;
  Ghosts counts_;
  uint32_t clock_ = 0;  // Only breaks ties, so it may wrap.
};

}  // namespace ucmd
