#pragma once

#include "cache/block_index.h"

namespace ucmd {

struct List {
  uint32_t first = kNone;
  uint32_t last = kNone;
};

// The links of any number of lists of ids. An id is in at most one of them.
class Links {
 public:
  bool contains(uint32_t id) const { return id < links_.size() && links_[id].before != kUnlinked; }
  uint32_t before(uint32_t id) const { return links_[id].before; }
  uint32_t after(uint32_t id) const { return links_[id].after; }

  void append(List& list, uint32_t id) {
    if (id >= links_.size()) links_.resize(id + 1);
    links_[id] = {list.last, kNone};
    (list.last == kNone ? list.first : links_[list.last].after) = id;
    list.last = id;
  }

  void remove(List& list, uint32_t id) {
    const auto [before, after] = std::exchange(links_[id], {});
    (before == kNone ? list.first : links_[before].after) = after;
    (after == kNone ? list.last : links_[after].before) = before;
  }

 private:
  static constexpr uint32_t kUnlinked = kNone - 1;
  struct Pair {
    uint32_t before = kUnlinked;
    uint32_t after = kUnlinked;
  };

  HugeVector<Pair> links_;
};

}  // namespace ucmd
