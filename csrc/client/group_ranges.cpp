#include "client/group_ranges.h"

namespace ucmd {
namespace {

constexpr uint64_t kRoundsPerArena = 16;

// A store's groups take turns, so that a prompt that does not fit keeps its head in all of them.
size_t blocks_per_round(const Transfer::Order& order, uint64_t arena_bytes) {
  if (!order.storing || order.block_ids.size() == 1) return order.keys.size();
  uint64_t position_bytes = 0;
  for (const GroupSpec& group : order.binding->space->groups) {
    for (const uint32_t bytes : group.shard_bytes) {
      position_bytes += round_up(bytes, order.session->page_bytes());
    }
  }
  return std::max<uint64_t>(arena_bytes / kRoundsPerArena / position_bytes, 1);
}

}  // namespace

GroupRanges::GroupRanges(const Transfer::Order& order, size_t count, uint64_t arena_bytes)
    : order_(order), round_(blocks_per_round(order, arena_bytes)), end_(std::min(round_, count)) {}

// A load with windows copies those that end at one length. No shorter length would have its own
// windows loaded, so it is that length or nothing.
void GroupRanges::fell_short(size_t position) {
  end_ = !order_.storing && order_.binding->space->windowed() ? 0 : position;
}

// Each round passes over the groups twice. Full attention goes first, since a window is of no use
// without it.
std::optional<GroupRange> GroupRanges::next_to_store() {
  const auto& groups = order_.binding->space->groups;
  while (true) {
    if (step_ == 2 * groups.size()) {
      if (end_ < first_ + round_ || end_ == order_.keys.size()) return std::nullopt;
      begin_ = first_ = end_;
      end_ = std::min(first_ + round_, order_.keys.size());
      step_ = 0;
    }
    const uint16_t group = step_ % groups.size();
    const bool its_pass = (groups[group].window > 0) == (step_ >= groups.size());
    if (!its_pass || !order_.binding->layouts[group] || begin_ >= end_) {
      ++step_;
      begin_ = first_;
      continue;
    }
    const auto ids = order_.block_ids[group].begin();
    const size_t gap = std::find(ids + begin_, ids + end_, kNoBlock) - ids;
    const GroupRange range{group, std::exchange(begin_, gap + 1), gap};
    if (range.begin < range.end) return range;
  }
}

std::optional<GroupRange> GroupRanges::next_to_load() {
  const auto& groups = order_.binding->space->groups;
  while (step_ < groups.size() && end_ > 0) {
    const uint16_t group = step_++;
    if (!order_.binding->layouts[group]) continue;
    const size_t window = groups[group].window;
    size_t begin = window == 0 ? 0 : end_ - std::min(window, end_);
    if (const auto floor = order_.floors.find(group); floor != order_.floors.end()) {
      // A floor is for the whole length.
      begin = end_ == order_.keys.size() ? std::clamp<size_t>(floor->second, begin, end_) : begin;
    }
    const auto ids = order_.block_ids[group].begin();
    if (window == 0 || std::find(ids + begin, ids + end_, kNoBlock) == ids + end_) {
      return GroupRange{group, begin, end_};
    }
    end_ = 0;
  }
  return std::nullopt;
}

}  // namespace ucmd
