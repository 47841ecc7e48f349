#pragma once

#include "cache/grant.h"
#include "lower/promoter.h"
#include "lower/write_behind.h"

namespace ucmd {

struct LowerStats {
  TierStats tier;
  std::vector<VolumeStats> volumes;
  Backlog backlog;
  uint64_t skipped_blocks;
};

// Everything below DRAM, as the cache sees it. It decides what moves where, and never waits: the
// mover's threads do the reading and writing.
class LowerTier {
 public:
  LowerTier(const TierOptions& options, Tier& dram, Namespaces& namespaces, Duration hold_lifetime);

  Volumes volumes;
  Catalog catalog;
  Promoter promoter;
  WriteBehind write_behind;

  // The block for a key if it can be promoted, or else kNone.
  BlockId find(const Namespace& space, size_t group, const Hash& key);
  // Promotes the blocks that follow a load's grant. Returns whether the first is on its way.
  bool read_ahead(const Chain& chain, size_t position);
  // Tells the policy of a store's leading keys.
  void offered(const Chain& chain, size_t count);

  // Starts what can be started. Returns when to call again.
  Time advance(Time now);
  void finish(uint64_t job, Outcome outcome, Time now);
  LowerStats stats();

 private:
  bool spill();

  Tier& dram_;
  Namespaces& namespaces_;
  BlockId spill_at_ = 0;
};

}  // namespace ucmd
