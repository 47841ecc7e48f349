#include "cache/matcher.h"

#include <algorithm>

namespace ucmd {

uint32_t Matcher::run(const Namespace& space, std::span<const Hash> keys) {
  const auto& groups = space.spec.groups;
  if (found_.size() < groups.size()) found_.resize(groups.size());
  usable_.clear();
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window == 0) keys = keys.first(find_leading(space, group, keys));
  }
  longest_ = keys.size();
  if (!space.spec.windowed()) return longest_;

  usable_.assign(divide_up(keys.size(), 8), 0xff);
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window > 0) strike_broken_windows(space, group, keys);
  }
  while (longest_ > 0 && !is_usable(longest_)) --longest_;
  return longest_;
}

size_t Matcher::find_leading(const Namespace& space, size_t group, std::span<const Hash> keys) {
  constexpr size_t kStride = 512;  // A miss costs at most this many needless probes.
  std::vector<BlockId>& found = found_[group];
  if (found.size() < keys.size()) found.resize(keys.size());
  const BlockIndex& index = tier_.index();
  for (size_t start = 0; start < keys.size(); start += kStride) {
    const size_t count = std::min(kStride, keys.size() - start);
    index.find_many(space.first_group + group, keys.subspan(start, count),
                    std::span(found).subspan(start));
    for (size_t i = start; i < start + count; ++i) {
      if (found[i] == kNone || index[found[i]].shards != space.shards_needed[group]) return i;
    }
  }
  return keys.size();
}

void Matcher::strike_broken_windows(const Namespace& space, size_t group,
                                    std::span<const Hash> keys) {
  std::vector<BlockId>& found = found_[group];
  if (found.size() < keys.size()) found.resize(keys.size());
  const BlockIndex& index = tier_.index();
  index.find_many(space.first_group + group, keys, found);
  const size_t window = space.spec.groups[group].window;
  size_t present = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool hit = found[i] != kNone && index[found[i]].shards == space.shards_needed[group];
    present = hit ? present + 1 : 0;
    if (present < std::min(window, i + 1)) usable_[i / 8] &= ~(1 << i % 8);
  }
}

std::span<const BlockId> Matcher::use(const Namespace& space) {
  needed_.clear();
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    const auto path = hits(group);
    const size_t window = space.spec.groups[group].window;
    if (window == 0) {
      // Blocks stored in parts with no parent named learn their order here.
      BlockIndex& index = tier_.index();
      for (size_t i = 1; i < path.size(); ++i) {
        if (index[path[i]].parent == kNone) index.link(path[i], path[i - 1]);
      }
      tier_.policy().used(path);
      needed_.insert(needed_.end(), path.begin(), path.end());
      continue;
    }
    tier_.policy().used(path.last(std::min(window, path.size())));
    for (size_t length = 1, covered = 0; length <= longest_; ++length) {
      if (!is_usable(length)) continue;
      const size_t first = std::max(covered, length - std::min(window, length));
      needed_.insert(needed_.end(), path.begin() + first, path.begin() + length);
      covered = length;
    }
  }
  return needed_;
}

}  // namespace ucmd
