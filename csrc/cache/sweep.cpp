#include "cache/sweep.h"

namespace ucmd {
namespace {

constexpr size_t kSweepSliceBlocks = 512;

}  // namespace

// The last block of a prefix would take all its evicted ancestors out of the index at once, however
// many they are. A claim that climbs ahead of that makes each a step of its own.
bool Sweep::step(const Doomed& doomed) {
  const BlockIndex& index = tier_->index();
  for (size_t left = kSweepSliceBlocks; left > 0; --left) {
    if (ancestor_ != kNone) {
      const Block& block = index[ancestor_];
      const bool goes = !block.resident() && block.children == 0 && block.claims == 1;
      tier_->unclaim(std::exchange(ancestor_, goes ? claim_parent(ancestor_) : kNone));
      continue;
    }
    if (next_ >= index.id_limit()) return false;
    const BlockId id = next_++;
    if (!index[id].resident() || !doomed(id, tier_->entries()[index[id].first_entry])) continue;
    if (index[id].children == 0) ancestor_ = claim_parent(id);
    tier_->evict(id);
    ++evicted_;
  }
  return true;
}

BlockId Sweep::claim_parent(BlockId block) {
  const BlockId parent = tier_->index()[block].parent;
  if (parent != kNone) tier_->claim(parent);
  return parent;
}

}  // namespace ucmd
