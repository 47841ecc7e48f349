#pragma once

#include "cache/namespaces.h"
#include "cache/tier.h"
#include "policy/ghosts.h"
#include "tiering/drives.h"

namespace ucmd {

// Says why each block of a lookup missed. It remembers the last million or so hashes that were
// stored, and in which family. An older one counts as never stored.
class Misses {
 public:
  Misses(Tier& dram, const Drives* drives);

  void set_drives(const Drives& drives) { drives_ = &drives; }
  void back_table() { seen_.back(); }
  void prefetch(const Hash& block) const { seen_.prefetch(scramble(block)); }
  void stored(const Namespace& space, const Hash& block) { remember(block, tag_of(space)); }
  void damaged(const Namespace& space, const Hash& block) { remember(block, tag_of(space) | 1); }
  bool was_stored(const Namespace& space, const Hash& block) const {
    const auto seen = seen_.find(scramble(block));
    return seen && (*seen & ~1u) == tag_of(space);
  }

  // `missed` are the keys after the hit. `late` says that a shared store has yet to answer for
  // them.
  MissCounts explain(const Namespace& space, std::span<const Hash> missed, bool late) const;

 private:
  static uint32_t tag_of(const Namespace& space) { return scramble(space.family->digest) << 1; }
  void remember(const Hash& block, uint32_t value);
  // Nothing if the block is whole, and so missed only because of one before it.
  std::optional<MissCause> cause_of(const Namespace& space, const Hash& key) const;

  Tier& dram_;
  const Drives* drives_;
  Ghosts seen_;
};

}  // namespace ucmd
