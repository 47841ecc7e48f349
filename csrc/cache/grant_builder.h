#pragma once

#include "cache/cache.h"

namespace ucmd {

// Decides how many of a chain's blocks go into one grant, and which tier each is copied to or
// from. Grants are kept small enough that a stopped client starves nobody.
class GrantBuilder {
 public:
  // `tiers` are those that the client can reach: DRAM, then the pools in order of preference.
  GrantBuilder(const Attachment& client, const Request& request, const Chain& chain,
               std::vector<Lease> tiers, Grant& grant);

  // A grant reads the DRAM entries of one namespace, which the request names.
  Verdict acquire();
  // After a kOtherSource.
  const Hash& other_source() const { return other_source_; }
  // Blocks that the drives have, if there are any, are in place already.
  Verdict reserve(const Drives* drives);

 private:
  // What the grant may still take of one tier, in blocks.
  struct Allowance {
    size_t blocks;
    std::vector<BlockId> found;
  };

  bool find_entries(BlockId block);
  size_t home_allowance() const;
  void fill_home_pool(std::vector<uint32_t> positions);

  const Attachment& client_;
  const Chain& chain_;
  Grant& grant_;
  bool has_home_pool_;
  std::vector<Allowance> allowances_;  // One per lease.
  std::vector<EntryId> entries_;       // Those in DRAM that the current block is read from.
  Hash other_source_;
};

}  // namespace ucmd
