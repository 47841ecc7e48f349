#include "cache/relocation.h"

#include <cstring>

namespace ucmd {
namespace {

constexpr int64_t kRelocationSliceBytes = 1 << 20;
// What other work is reckoned to cost, in bytes of copying.
constexpr int64_t kCostOfLook = 128;
constexpr int64_t kCostOfEviction = 4096;

}  // namespace

bool Relocation::step(const std::function<BlockId(const EntryKey&)>& block_of) {
  for (int64_t budget = kRelocationSliceBytes; budget > 0; budget -= kCostOfLook) {
    if (tier_.pages().stranded_pages() == 0 || next_ >= tier_.entries().id_limit()) return false;
    const bool stranded = is_stranded(next_);
    const EntryKey key = tier_.entries()[next_].key;
    const bool crowded = tier_.listed_bytes() > tier_.capacity_bytes() ||
                         (stranded && tier_.free_bytes() < key.bytes);
    if (crowded && tier_.evict_one()) {
      budget -= kCostOfEviction;
      continue;
    }
    const EntryId old = next_++;
    if (!stranded) continue;
    const EntryId fresh = tier_.create(key, tier_.entries()[old].stamp);
    if (fresh == kNone) {
      tier_.evict(block_of(key));
    } else {
      copy(old, fresh);
      tier_.replace(block_of(key), old, fresh);
    }
    budget -= key.bytes + kCostOfEviction;
  }
  return true;
}

bool Relocation::is_stranded(EntryId id) const {
  if (!tier_.entries()[id].published()) return false;
  bool stranded = false;
  tier_.entries().for_each_extent(id, [&](Extent extent) {
    stranded |= extent.first + extent.count > tier_.pages().total_pages();
  });
  return stranded;
}

void Relocation::copy(EntryId from, EntryId to) {
  const size_t page_bytes = tier_.page_bytes();
  std::vector<Extent> sources;
  tier_.entries().for_each_extent(from, [&](Extent extent) { sources.push_back(extent); });
  auto source = sources.begin();
  tier_.entries().for_each_extent(to, [&](Extent target) {
    while (target.count > 0) {
      const uint32_t pages = std::min(target.count, source->count);
      std::memcpy(arena_ + target.first * page_bytes, arena_ + source->first * page_bytes,
                  pages * page_bytes);
      target = {target.first + pages, target.count - pages};
      *source = {source->first + pages, source->count - pages};
      if (source->count == 0) ++source;
    }
  });
}

}  // namespace ucmd
