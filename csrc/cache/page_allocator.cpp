#include "cache/page_allocator.h"

#include <algorithm>
#include <cassert>

namespace ucmd {

PageAllocator::PageAllocator(uint32_t pages) { set_total(pages); }

// The free pages that may change sides are taken out, and given back under the new bound.
void PageAllocator::set_total(uint32_t pages) {
  Holes loose = std::exchange(withheld_, {});
  withheld_pages_ = 0;
  if (pages > extent_) loose[pages] = pages - extent_;
  while (!by_end_.empty() && by_end_.rbegin()->first > pages) {
    const auto last = std::prev(by_end_.end());
    free_ -= loose[last->first] = last->second;
    resize(last, 0);
  }
  total_ = pages;
  extent_ = std::max(extent_, pages);
  for (const auto& [end, count] : loose) give_back({end - count, count});
}

bool PageAllocator::fits(uint64_t pages, size_t pieces) const {
  uint64_t found = 0;
  for (auto hole = by_size_.rbegin(); hole != by_size_.rend() && pieces > 0 && found < pages;
       ++hole, --pieces) {
    found += hole->first;
  }
  return found >= pages;
}

std::vector<Extent> PageAllocator::holes_after(uint32_t page, size_t most) const {
  std::vector<Extent> holes;
  for (auto hole = by_end_.upper_bound(page); hole != by_end_.end() && holes.size() < most;
       ++hole) {
    holes.push_back({hole->first - hole->second, hole->second});
  }
  return holes;
}

Extent PageAllocator::take(uint32_t wanted) {
  assert(wanted > 0 && free_ > 0);
  auto hole = run_.pages_left > 0 ? by_end_.find(run_.hole_end) : by_end_.end();
  if (hole == by_end_.end()) {
    auto fit = by_size_.lower_bound({std::max(wanted, run_.pages_left), 0});
    if (fit == by_size_.end()) --fit;
    hole = by_end_.find(fit->second);
  }
  const auto [end, count] = *hole;
  const Extent taken{end - count, std::min(wanted, count)};
  resize(hole, count - taken.count);
  run_ = {run_.pages_left - std::min(run_.pages_left, taken.count), end};
  free_ -= taken.count;
  return taken;
}

bool PageAllocator::take_exactly(Extent extent) {
  const uint64_t end = uint64_t{extent.first} + extent.count;
  const auto hole = by_end_.upper_bound(extent.first);
  if (extent.count == 0 || hole == by_end_.end() || hole->first < end) return false;
  const uint32_t start = hole->first - hole->second;
  if (start > extent.first) return false;
  resize(hole, hole->first - end);
  free_ -= end - start;
  if (start < extent.first) add_hole({start, extent.first - start});
  return true;
}

Extent PageAllocator::free_from(uint32_t page) const {
  auto hole = by_end_.upper_bound(page);
  if (hole == by_end_.end()) {
    hole = withheld_.upper_bound(page);
    if (hole == withheld_.end()) return {UINT32_MAX, 0};
  }
  const uint32_t first = std::max(page, hole->first - hole->second);
  return {first, hole->first - first};
}

void PageAllocator::give_back(Extent extent) {
  const uint32_t end = extent.first + extent.count;
  ++releases_;
  if (end <= total_) return add_hole(extent);
  if (extent.first < total_) add_hole({extent.first, total_ - extent.first});
  withheld_pages_ += withheld_[end] = end - std::max(extent.first, total_);
  if (stranded_pages() > 0) return;
  extent_ = total_;
  withheld_.clear();
  withheld_pages_ = 0;
}

void PageAllocator::add_hole(Extent extent) {
  const uint32_t end = extent.first + extent.count;
  uint32_t count = extent.count;
  free_ += count;
  auto after = by_end_.lower_bound(extent.first);
  if (after != by_end_.end() && after->first == extent.first) {
    count += after->second;
    resize(after++, 0);
  }
  assert(after == by_end_.end() || after->first - after->second >= end);
  if (after != by_end_.end() && after->first - after->second == end) {
    resize(after, after->second + count);
  } else {
    by_end_.emplace_hint(after, end, count);
    by_size_.emplace(count, end);
  }
}

void PageAllocator::resize(Holes::iterator hole, uint32_t count) {
  auto node = by_size_.extract({hole->second, hole->first});
  if (count == 0) {
    by_end_.erase(hole);
    return;
  }
  hole->second = node.value().first = count;
  by_size_.insert(std::move(node));
}

}  // namespace ucmd
