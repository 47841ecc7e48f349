#pragma once

#include <vector>

#include "cache/block_index.h"

namespace ucmd {

// Min-heaps of ids, whose ranks can change. An id is in at most one of them.
class Heaps {
 public:
  explicit Heaps(size_t count) : heaps_(count) {}

  bool contains(uint32_t id) const { return id < places_.size() && places_[id] != kNone; }
  // The id of the lowest rank, or kNone.
  uint32_t top(size_t heap) const { return heaps_[heap].empty() ? kNone : heaps_[heap][0].id; }
  // Adds the id, or moves it if it is there.
  void set(size_t heap, uint32_t id, uint64_t rank);
  void erase(size_t heap, uint32_t id);

 private:
  struct [[gnu::packed]] Item {
    uint64_t rank;
    uint32_t id;
  };

  void sift(HugeVector<Item>& items, size_t hole, Item item);

  std::vector<HugeVector<Item>> heaps_;
  HugeVector<uint32_t> places_;
};

}  // namespace ucmd
