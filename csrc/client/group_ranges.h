#pragma once

#include "client/transfer.h"

namespace ucmd {

// The blocks [begin, end) of one group.
struct GroupRange {
  uint16_t group;
  size_t begin;
  size_t end;
};

// The order in which a transfer copies its groups, and how many blocks that leaves in place.
class GroupRanges {
 public:
  // `count` is how many of the order's keys to transfer.
  GroupRanges(const Transfer::Order& order, size_t count, uint64_t arena_bytes);

  std::optional<GroupRange> next() { return order_.storing ? next_to_store() : next_to_load(); }
  // The last range got no further than `position`.
  void fell_short(size_t position);
  // The result, once there is no next range.
  size_t count() const { return end_; }
  // The leading blocks that earlier rounds have stored in every group.
  size_t stored() const { return first_; }

 private:
  std::optional<GroupRange> next_to_store();
  std::optional<GroupRange> next_to_load();

  const Transfer::Order& order_;
  size_t round_;      // In blocks. A load has one round.
  size_t first_ = 0;  // These two bound the current round.
  size_t end_;
  size_t step_ = 0;  // Counts the groups that the round has dealt with.
  size_t begin_ = 0;
};

}  // namespace ucmd
