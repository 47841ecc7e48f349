#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "common/hash.h"

namespace ucmd {

// Collects the blocks that DRAM or the drives gain or lose, for engines that publish KV events.
// It says only which blocks changed. A watcher then asks where they are, so order does not matter.
class ChangeFeed {
 public:
  uint64_t watch(const Hash& family) {
    watchers_[++last_id_].family = family;
    return last_id_;
  }
  void unwatch(uint64_t id) { watchers_.erase(id); }

  void note(const Hash& family, const Hash& block) {
    for (auto& [id, watcher] : watchers_) {
      if (watcher.family != family || !watcher.blocks) continue;
      if (watcher.blocks->size() == kMaxBlocks) {
        watcher.blocks.reset();
      } else if (watcher.blocks->empty() || watcher.blocks->back() != block) {
        watcher.blocks->push_back(block);
      }
    }
  }

  // The blocks since the last call, or nothing if there were too many to keep.
  std::optional<std::vector<Hash>> take(uint64_t id) {
    return std::exchange(watchers_.at(id).blocks, std::vector<Hash>());
  }

 private:
  static constexpr size_t kMaxBlocks = 1 << 16;

  struct Watcher {
    Hash family;
    std::optional<std::vector<Hash>> blocks{std::in_place};
  };

  std::map<uint64_t, Watcher> watchers_;
  uint64_t last_id_ = 0;
};

}  // namespace ucmd
