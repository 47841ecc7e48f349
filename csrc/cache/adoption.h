#pragma once

#include "cache/namespaces.h"
#include "cache/pinned_prefixes.h"

namespace ucmd {

// Takes over the arena of a dead daemon. That daemon's clients may still be copying, so what they
// had pinned stays pinned until they are known to have let go.
class Adoption {
 public:
  Adoption(Tier& dram, Namespaces& namespaces, PinnedPrefixes& prefixes)
      : dram_(dram), namespaces_(namespaces), prefixes_(prefixes) {}

  // Fills the empty tier from its table. Throws if that is inconsistent, and then the tier must
  // not be used.
  void adopt(Owners alive);
  // Unpins what only other owners than these had pinned.
  void narrow_to(Owners alive);

 private:
  void take_pages(std::span<const EntryId> entries);
  void list(EntryId id);

  Tier& dram_;
  Namespaces& namespaces_;
  PinnedPrefixes& prefixes_;
  std::vector<std::pair<EntryId, Owners>> pinned_;
};

}  // namespace ucmd
