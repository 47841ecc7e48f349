#include "policy/heaps.h"

namespace ucmd {

void Heaps::set(size_t heap, uint32_t id, uint64_t rank) {
  HugeVector<Item>& items = heaps_[heap];
  if (id >= places_.size()) places_.resize(id + 1, kNone);
  if (places_[id] == kNone) {
    places_[id] = items.size();
    items.emplace_back();
  }
  sift(items, places_[id], {rank, id});
}

void Heaps::erase(size_t heap, uint32_t id) {
  if (!contains(id)) return;
  HugeVector<Item>& items = heaps_[heap];
  const size_t hole = std::exchange(places_[id], kNone);
  const Item last = items.back();
  items.pop_back();
  if (hole < items.size()) sift(items, hole, last);
}

void Heaps::sift(HugeVector<Item>& items, size_t hole, Item item) {
  auto fill_from = [&](size_t source) {
    items[hole] = items[source];
    places_[items[hole].id] = hole;
    hole = source;
  };
  while (hole > 0 && item.rank < items[(hole - 1) / 2].rank) fill_from((hole - 1) / 2);
  for (size_t child; (child = 2 * hole + 1) < items.size(); fill_from(child)) {
    if (child + 1 < items.size() && items[child + 1].rank < items[child].rank) ++child;
    if (items[child].rank >= item.rank) break;
  }
  items[hole] = item;
  places_[item.id] = hole;
}

}  // namespace ucmd
