#pragma once

#include "cache/tier.h"

namespace ucmd {

// One pass over a tier that evicts some of its blocks, claimed or not, a slice at a time.
// Once it has begun it must be taken to its end, since it may have a claim between slices.
class Sweep {
 public:
  // Is given each resident block and its first entry once, just before the block would go.
  using Doomed = std::function<bool(BlockId, const Entry&)>;

  explicit Sweep(Tier& tier) : tier_(&tier) {}

  // Returns whether there is more to do.
  bool step(const Doomed& doomed);
  const Tier& tier() const { return *tier_; }
  uint64_t evicted() const { return evicted_; }

 private:
  BlockId claim_parent(BlockId block);

  Tier* tier_;
  BlockId next_ = 0;
  BlockId ancestor_ = kNone;  // Claimed. It is of the block that went last.
  uint64_t evicted_ = 0;
};

}  // namespace ucmd
