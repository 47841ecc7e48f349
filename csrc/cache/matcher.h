#pragma once

#include "cache/namespaces.h"
#include "tiering/reader.h"

namespace ucmd {

// The first block of a group's window, for a prefix of this length.
inline size_t window_start(const GroupSpec& group, size_t length) {
  return group.window == 0 ? 0 : length - std::min<size_t>(group.window, length);
}

// Applies the window rule: a prefix length is usable when, for every group and shard, the window
// that ends there is present, in DRAM or below it. Results last until the next `run`.
class Matcher {
 public:
  Matcher(Tier& tier, Locations* below) : tier_(tier), below_(below) {}

  void look_below(Locations& below) { below_ = &below; }
  // Looks up a prompt's keys from the request's `start` to its `limit`. Returns the longest usable
  // length. Lengths count from `start`.
  uint32_t run(const Namespace& space, std::span<const Hash> keys, const Request& request);
  uint32_t start() const { return start_; }
  uint32_t limit() const { return limit_; }
  uint32_t longest() const { return longest_; }
  // How many of the prompt's leading blocks every group of full attention has. 0 with no such
  // group.
  uint32_t present() const { return present_; }
  // Bit n - 1 says that length n is usable. Empty if every length up to the longest is.
  std::span<const uint8_t> usable() const { return usable_; }
  // A group's blocks for the keys from `start` up to the longest usable length.
  std::span<const BlockId> hits(size_t group) const { return prefix(group).subspan(start_); }
  // Those of a group of full attention from the prompt's first key on, where some may be kNone.
  std::span<const BlockId> prefix(size_t group) const {
    return std::span(found_[group]).first(start_ + longest_);
  }
  // Gives the needed blocks that are only below DRAM a place in DRAM's index, which a hold must
  // then claim, and starts reading them. Returns the needed blocks that are on drives.
  std::span<const BlockId> use_below(const Namespace& space, std::span<const Hash> keys,
                                     Reader& reader, Time now);
  // Tells the policy of the hit and of the head that the engine has, and returns the blocks that
  // the usable lengths need. This is apart from `run` so that the client need not wait for it.
  std::span<const BlockId> use(const Namespace& space);

 private:
  bool is_usable(size_t length) const { return usable_[(length - 1) / 8] >> (length - 1) % 8 & 1; }
  bool is_below(const Namespace& space, size_t group, const Hash& key) const;
  // The first block of a group that a prefix of this length needs.
  size_t first_needed(const Namespace& space, size_t group, size_t length) const;
  template <typename Visit>
  void for_each_needed(const Namespace& space, size_t group, Visit visit) const;
  size_t find_run(const Namespace& space, size_t group, std::span<const Hash> keys, size_t first);
  void strike_broken_windows(const Namespace& space, size_t group, std::span<const Hash> keys);

  Tier& tier_;
  Locations* below_;
  uint32_t start_ = 0;
  uint32_t limit_ = 0;
  uint32_t floor_ = 0;  // From `start` on.
  std::bitset<kMaxGroups> floored_;
  uint32_t longest_ = 0;
  uint32_t present_ = 0;
  std::vector<std::vector<BlockId>> found_;  // Per group and key.
  std::vector<uint8_t> usable_;
  std::vector<BlockId> needed_;
  std::vector<BlockId> found_below_;
  std::vector<BlockId> needed_below_;
};

}  // namespace ucmd
