#pragma once

#include "cache/tier.h"

namespace ucmd {

// Empties the pages that a tier has lost by shrinking, while clients go on.
//
// The policy evicts until the rest fits, and the entries that remain past the end are copied to
// free pages. A reader keeps the pages that it was told, and a writer publishes where it wrote, so
// passes are repeated until no page is stranded.
class Relocation {
 public:
  Relocation(Tier& tier, std::byte* arena) : tier_(tier), arena_(arena) {}

  // Does a slice of a pass. Returns false if that was its last.
  bool step(const std::function<BlockId(const EntryKey&)>& block_of);

 private:
  bool is_stranded(EntryId id) const;
  void copy(EntryId from, EntryId to);

  Tier& tier_;
  std::byte* arena_;
  EntryId next_ = 0;
};

}  // namespace ucmd
