#pragma once

#include <unordered_set>

#include "cache/namespaces.h"
#include "tiering/backends.h"
#include "tiering/catalog.h"

namespace ucmd {

constexpr uint32_t kDrivePageBytes = 4096;

// What the drives hold, and where: one index and one eviction policy over the pages of all of them.
// All the entries of a block are on one drive, and of one namespace.
class Drives {
 public:
  Drives(const TierOptions& options, Backends& backends, Namespaces& namespaces);

  Tier tier;
  Catalog catalog;

  BackendId drive_of(BlockId block) const {
    return tier.entries()[tier.index()[block].first_entry].volume;
  }
  bool readable(BlockId block) const {
    const bool hidden = hidden_until_ != Time::max() && suspects_.contains(block);
    return backends_[drive_of(block)].readable && !hidden;
  }
  // The block if all its shards can be read now, or else kNone.
  BlockId find(const Namespace& space, size_t group, const Hash& key) const;
  // Whether it is there, and there is no reason to store it again.
  bool has_sound_copy(const Namespace& space, size_t group, const Hash& key) const;

  // A write to a drive that has stalled does not count, so that another drive takes the block.
  bool being_written(BlockId block) const {
    const auto found = writing_.find(block);
    return found != writing_.end() && backends_[found->second].accepts_writes;
  }
  void begin_write(BlockId block, BackendId drive) { writing_[block] = drive; }
  void end_write(BlockId block, BackendId drive) {
    if (const auto found = writing_.find(block); found != writing_.end() && found->second == drive)
      writing_.erase(found);
  }

  // Whether `count` blocks, each of these pages and entries, fit on the drive in long pieces.
  bool has_room(BackendId drive, uint64_t pages, uint32_t entries, uint64_t count = 1);
  // Frees all but the first pages of an entry that only its job has. Returns its new id.
  EntryId shrink(EntryId entry, uint32_t pages);

  // A block that could not be read, time after time, is a miss for a while. An engine then computes
  // and stores it again, which moves it off a bad sector. It is not deleted, for the drive may
  // mend.
  void suspect(BlockId block, Time now);
  void acquit(BlockId block) { suspects_.erase(block); }
  // Returns when to call again.
  Time expire(Time now);

 private:
  Backends& backends_;
  bool compressing_ = false;
  std::unordered_map<BlockId, BackendId> writing_;
  std::unordered_set<BlockId> suspects_;
  Time hidden_until_ = Time::max();  // Suspects are hidden unless it is this.
};

}  // namespace ucmd
