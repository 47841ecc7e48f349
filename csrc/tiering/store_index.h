#pragma once

#include <list>

#include "cache/block_index.h"
#include "common/waiting.h"

namespace ucmd {

// The blocks that shared stores have lately said they have. They count as hits, and are read as a
// drive's are. A store evicts by its own rules, so this knowledge ends soon after it was last used.
class StoreIndex {
 public:
  using Stores = uint8_t;  // A bit for each.

  void set_lifetime(Duration lifetime) { lifetime_ = lifetime; }

  Stores find(GroupId group, const Hash& key) const {
    const BlockId id = answers_.empty() ? kNone : index_.find(group, key);
    return id == kNone || known_[id].answer->cleared ? 0 : known_[id].stores;
  }
  // The blocks that one probe finds are kept and forgotten together, however long a load of them
  // is.
  // Of the stores that have a block, only those count that have it from the same namespace.
  void add(uint64_t probe, GroupId group, const Hash& key, size_t store, uint64_t serial, Time now);
  // Of that namespace, for a block that some store has.
  uint64_t serial_of(GroupId group, const Hash& key) const {
    return known_[index_.find(group, key)].serial;
  }
  void keep(GroupId group, const Hash& key, Time now);
  void remove(GroupId group, const Hash& key, size_t store);
  void clear() {
    for (Answer& answer : answers_) answer.cleared = true;
  }
  // Returns when to call again.
  Time expire(Time now);

 private:
  struct Answer {
    uint64_t probe;
    Time deadline;
    std::vector<BlockId> blocks{};
    bool cleared = false;
  };
  struct Known {
    Stores stores = 0;
    std::list<Answer>::iterator answer{};
    uint64_t serial = 0;
  };

  void extend(std::list<Answer>::iterator answer, Time now);

  Duration lifetime_{};
  BlockIndex index_;
  HugeVector<Known> known_;    // By block of that index.
  std::list<Answer> answers_;  // Soonest deadline first.
};

}  // namespace ucmd
