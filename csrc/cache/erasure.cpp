#include "cache/erasure.h"

#include <cstring>

namespace ucmd {
namespace {

constexpr int64_t kErasureSliceBytes = 1 << 20;
// What other work is reckoned to cost, in bytes of zeroing.
constexpr int64_t kCostOfRecord = 256;
constexpr int64_t kCostOfPage = 16;

}  // namespace

bool Erasure::step() {
  for (budget_ = kErasureSliceBytes; budget_ > 0; budget_ -= kCostOfRecord) {
    if (next_entry_ < tier_.entries().id_limit()) {
      clean_entry(next_entry_++);
    } else if (next_page_ < dirty_.size()) {
      clean_free_pages();
    } else {
      next_entry_ = next_page_ = 0;
      return false;
    }
  }
  return true;
}

bool Erasure::is_dirty(EntryId entry) const {
  bool dirty = false;
  tier_.entries().for_each_extent(entry, [&](Extent extent) {
    for (uint32_t i = 0; i < extent.count && !dirty; ++i) dirty = is_dirty_page(extent.first + i);
  });
  return dirty;
}

void Erasure::clean_entry(EntryId id) {
  Entry& entry = tier_.entries()[id];
  // A block's hash would let a guess of its prompt be confirmed.
  if (entry.state == EntryState::kFree) {
    entry.more_extents = {};
    entry.stamp = {};
  }
  if (!entry.published()) return;
  uint32_t left = entry.key.bytes;
  tier_.entries().for_each_extent(id, [&](Extent extent) {
    for (uint32_t i = 0; i < extent.count; ++i) {
      const uint32_t kept = std::min(left, tier_.page_bytes());
      clean_page(extent.first + i, kept);
      left -= kept;
    }
  });
}

void Erasure::clean_free_pages() {
  Extent hole = tier_.pages().free_from(next_page_);
  // The pages that a shrink has emptied are about to be given up.
  if (hole.count == 0 && tier_.pages().stranded_pages() == 0) {
    hole.first = std::max(next_page_, tier_.pages().total_pages());
    hole.count = UINT32_MAX - hole.first;
  }
  const size_t end = std::min<size_t>(size_t{hole.first} + hole.count, dirty_.size());
  for (next_page_ = hole.first; next_page_ < end && budget_ > 0;) clean_page(next_page_++, 0);
}

void Erasure::clean_page(uint32_t page, uint32_t kept_bytes) {
  budget_ -= kCostOfPage;
  if (!is_dirty_page(page)) return;
  const size_t bytes = tier_.page_bytes() - kept_bytes;
  std::memset(arena_ + size_t{page} * tier_.page_bytes() + kept_bytes, 0, bytes);
  budget_ -= bytes;
  dirty_[page] = false;
  --dirty_pages_;
}

}  // namespace ucmd
