#include "cache/matcher.h"

#include <algorithm>

namespace ucmd {

uint32_t Matcher::run(const Namespace& space, std::span<const Hash> keys, const Request& request) {
  const auto& groups = space.spec.groups;
  if (found_.size() < groups.size()) found_.resize(groups.size());
  usable_.clear();
  const size_t start = start_ = std::min<size_t>(request.start, keys.size());
  const size_t limit = limit_ = std::clamp<size_t>(request.limit, start, keys.size());
  size_t head = start, end = keys.size();
  bool any_full = false;
  for (size_t group = 0; group < groups.size(); ++group) {
    if (found_[group].size() < keys.size()) found_[group].resize(keys.size());
    if (groups[group].window > 0) continue;
    any_full = true;
    head = find_run(space, group, keys.first(head), 0);
    std::fill(found_[group].begin() + head, found_[group].begin() + start, kNone);
    end = find_run(space, group, keys.first(end), start);
  }
  present_ = !any_full ? 0 : head < start ? head : end;
  keys = keys.first(std::min(end, limit)).subspan(start);
  longest_ = keys.size();
  if (!space.spec.windowed()) return longest_;

  floored_ = request.floored_groups;
  floor_ = any_full ? std::max(request.floor, start_) - start_ : 0;  // A hit needs some block.
  usable_.assign(divide_up(keys.size(), 8), 0xff);
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window > 0) strike_broken_windows(space, group, keys);
  }
  while (longest_ > 0 && !is_usable(longest_)) --longest_;
  return longest_;
}

size_t Matcher::first_needed(const Namespace& space, size_t group, size_t length) const {
  const GroupSpec& spec = space.spec.groups[group];
  const size_t floor = spec.window > 0 && floored_[group] ? floor_ : 0;
  return std::clamp(floor, window_start(spec, length), length);
}

bool Matcher::is_below(const Namespace& space, size_t group, const Hash& key) const {
  return below_ != nullptr && below_->locate(space, group, key) != kNowhere;
}

// Returns the position of the first miss from `first` on.
size_t Matcher::find_run(const Namespace& space, size_t group, std::span<const Hash> keys,
                         size_t first) {
  constexpr size_t kStride = 512;  // A miss costs at most this many needless probes.
  std::vector<BlockId>& found = found_[group];
  const BlockIndex& index = tier_.index();
  for (size_t start = first; start < keys.size(); start += kStride) {
    const size_t count = std::min(kStride, keys.size() - start);
    index.find_many(space.first_group + group, keys.subspan(start, count),
                    std::span(found).subspan(start));
    for (size_t i = start; i < start + count; ++i) {
      if (tier_.is_whole(found[i])) continue;
      if (!is_below(space, group, keys[i])) return i;
    }
  }
  return keys.size();
}

void Matcher::strike_broken_windows(const Namespace& space, size_t group,
                                    std::span<const Hash> keys) {
  const auto found = std::span(found_[group]).subspan(start_);
  const BlockIndex& index = tier_.index();
  index.find_many(space.first_group + group, keys, found);
  size_t present = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    const bool hit = tier_.is_whole(found[i]);
    present = hit || is_below(space, group, keys[i]) ? present + 1 : 0;
    if (present < i + 1 - first_needed(space, group, i + 1)) usable_[i / 8] &= ~(1 << i % 8);
  }
}

// Calls `visit(first, end)` for each range of positions that some usable length needs.
template <typename Visit>
void Matcher::for_each_needed(const Namespace& space, size_t group, Visit visit) const {
  if (space.spec.groups[group].window == 0) return visit(0, longest_);
  for (size_t length = 1, covered = 0; length <= longest_; ++length) {
    if (!is_usable(length)) continue;
    visit(std::max(covered, first_needed(space, group, length)), length);
    covered = length;
  }
}

std::span<const BlockId> Matcher::use_below(const Namespace& space, std::span<const Hash> prompt,
                                            Reader& reader, Time now) {
  needed_below_.clear();
  const auto keys = prompt.subspan(start_, longest_);
  Tier* drives = below_->drives ? &below_->drives->tier : nullptr;
  found_below_.assign(longest_, kNone);
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    const GroupId group_id = space.first_group + group;
    const size_t window = space.spec.groups[group].window;
    const size_t first_loaded = first_needed(space, group, longest_);
    size_t unloaded = needed_below_.size();
    if (drives) drives->index().find_many(group_id, keys, found_below_);
    for_each_needed(space, group, [&](size_t first, size_t end) {
      for (size_t i = first; i < end; ++i) {
        if (const BlockId copy = found_below_[i]; copy != kNone) {
          needed_below_.push_back(copy);
          unloaded += i < first_loaded;
          if (window == 0 && i > 0 && found_below_[i - 1] != kNone) {
            drives->index().link(copy, found_below_[i - 1]);
          }
        }
        BlockId& block = found_[group][start_ + i];
        if (tier_.is_whole(block)) continue;
        if (block == kNone) block = tier_.index().find_or_add(group_id, keys[i]);
        if (i >= first_loaded) {
          reader.want(space, group, keys[i], start_ + i > 0 ? &prompt[start_ + i - 1] : nullptr,
                      Reader::kPrefetch, now);
        }
      }
    });
    if (drives) drives->policy().used(std::span(needed_below_).subspan(unloaded));
  }
  return needed_below_;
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
    }
    tier_.policy().used(path.subspan(first_needed(space, group, path.size())));
    if (window == 0 && start_ > 0) {
      const auto head = prefix(group).first(start_);
      tier_.policy().used({head.begin(), std::ranges::find(head, kNone)});
    }
    for_each_needed(space, group, [&](size_t first, size_t end) {
      needed_.insert(needed_.end(), path.begin() + first, path.begin() + end);
    });
  }
  return needed_;
}

}  // namespace ucmd
