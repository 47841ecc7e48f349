#include "cache/misses.h"

namespace ucmd {
namespace {

constexpr uint64_t kRememberedBlocks = 1 << 20;
constexpr size_t kMaxExplained = 8192;  // Past these, a lookup's blocks take the last cause found.

}  // namespace

Misses::Misses(Tier& dram, const Drives* drives)
    : dram_(dram), drives_(drives), seen_(8 * kRememberedBlocks) {
  seen_.reserve(kRememberedBlocks);
}

void Misses::remember(const Hash& block, uint32_t value) {
  const uint64_t name = scramble(block);
  seen_.take(name);
  seen_.add(name, value);
}

MissCounts Misses::explain(const Namespace& space, std::span<const Hash> missed, bool late) const {
  constexpr size_t kAhead = 8;
  MissCounts counts{};
  MissCause cause = kIncomplete;
  const size_t end = std::min(missed.size(), kMaxExplained / space.spec.groups.size());
  size_t at = 0;
  // A hash covers all before it, so nothing follows one that was never stored.
  for (; at < end && cause != kNeverStored; ++at) {
    if (at + kAhead < end) seen_.prefetch(scramble(missed[at + kAhead]));
    cause = cause_of(space, missed[at]).value_or(cause);
    ++counts[cause];
  }
  counts[cause] += missed.size() - at;
  if (late) counts[kTooSlow] += std::exchange(counts[kNeverStored], 0);
  return counts;
}

std::optional<MissCause> Misses::cause_of(const Namespace& space, const Hash& key) const {
  bool whole = true, some = false, lacks_full_group = false;
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    const BlockId above = dram_.index().find(space.first_group + group, key);
    uint32_t shards = above == kNone ? 0 : dram_.index()[above].shards;
    bool is_whole = dram_.is_whole(above);
    if (drives_ != nullptr && !is_whole) {
      const BlockIndex& index = drives_->tier.index();
      const BlockId below = index.find(space.first_group + group, key);
      if (below != kNone && index[below].resident()) {
        if (!drives_->readable(below)) return kTooSlow;
        shards += index[below].shards;
        is_whole = index[below].whole;
      }
    }
    whole &= is_whole;
    some |= shards > 0;
    lacks_full_group |= shards == 0 && space.spec.groups[group].window == 0;
  }
  if (whole) return std::nullopt;
  const auto seen = seen_.find(scramble(key));
  if (seen == (tag_of(space) | 1)) return kDamaged;
  if (some && !lacks_full_group) return kIncomplete;
  if (!seen) return some ? kIncomplete : kNeverStored;
  return (*seen & ~1u) == tag_of(space) ? kEvicted : kOtherNamespace;
}

}  // namespace ucmd
