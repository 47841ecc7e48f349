#pragma once

#include <array>
#include <list>
#include <map>
#include <unordered_map>

#include "cache/tier.h"
#include "common/waiting.h"

namespace ucmd {

using AttachmentId = uint32_t;

// Expiring claims that keep the blocks of a lookup from eviction until they are loaded.
//
// Any client may renew or end a hold by its id. A hold with an *owner* has no id that a caller
// knows, so it ends when its owner transfers its last block, or detaches.
class Holds {
 public:
  explicit Holds(Tier& tier);

  void set_lower(Tier& lower) { lower_ = &lower; }
  void set_lifetime(Duration lifetime);

  // The id that the next hold gets, so that a reply can go out before the hold is made.
  uint64_t next_id() const { return next_id_; }
  size_t size() const { return holds_.size(); }
  Duration lifetime() const { return lifetime_; }

  void add(std::span<const BlockId> blocks, std::span<const BlockId> lower_blocks,
           AttachmentId owner, Time now);
  bool renew(uint64_t id, Time now);
  void drop(uint64_t id);
  void transferred(AttachmentId owner, std::span<const BlockId> blocks);
  void drop_owned_by(AttachmentId owner);
  // Ends the holds that are due, and returns when the next one is.
  Time expire(Time now);

 private:
  struct Hold {
    uint64_t id;
    Time deadline;
    AttachmentId owner;
    uint32_t lookups;  // Repeats of one lookup share an owned hold, and each awaits its load.
    std::vector<BlockId> blocks;  // In DRAM's index, even those that are only below it.
    std::vector<BlockId> lower_blocks;
  };
  using Position = std::list<Hold>::iterator;

  uint64_t take_id();
  void extend(Position hold, Time now);
  void end(Position hold);

  Tier& tier_;
  Tier* lower_ = nullptr;
  Duration lifetime_{};
  std::array<uint64_t, 3> id_source_;  // A secret, and a counter.
  uint64_t next_id_ = 0;
  size_t claims_ = 0;
  std::list<Hold> holds_;  // Soonest deadline first.
  std::unordered_map<uint64_t, Position> by_id_;
  std::multimap<std::pair<AttachmentId, BlockId>, Position> by_owner_and_last_block_;
};

}  // namespace ucmd
