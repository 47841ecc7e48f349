#include "lower/lower_tier.h"

namespace ucmd {
namespace {

constexpr uint64_t kReadAheadShare = 8;  // Of DRAM, for each load.
constexpr size_t kMaxSpillProbes = 1 << 14;

}  // namespace

LowerTier::LowerTier(const TierOptions& options, Tier& dram, Namespaces& namespaces,
                     Duration hold_lifetime)
    : volumes(options, dram),
      catalog(volumes, namespaces),
      // A load must find its blocks, however short the holds are.
      promoter(dram, volumes, namespaces,
               std::clamp<Duration>(hold_lifetime, from_seconds(1), from_seconds(10))),
      write_behind(dram, volumes, catalog, namespaces),
      dram_(dram),
      namespaces_(namespaces) {
  dram.spill = [this] { return spill(); };
}

BlockId LowerTier::find(const Namespace& space, size_t group, const Hash& key) {
  if (space.group_bytes[group] > dram_.capacity_bytes()) return kNone;
  const BlockId block = volumes.tier().index().find(space.first_group + group, key);
  return volumes.has(block, space.shards_needed[group]) ? block : kNone;
}

bool LowerTier::read_ahead(const Chain& chain, size_t first) {
  const uint64_t block_bytes = dram_.padded(chain.space.group_bytes[chain.group]);
  const size_t window =
      std::max<uint64_t>(dram_.capacity_bytes() / kReadAheadShare / block_bytes, 1);
  bool first_is_coming = false;
  for (size_t at = first; at < std::min(chain.keys.size(), first + window); ++at) {
    const BlockId above = dram_.index().find(chain.group_id(), chain.keys[at]);
    if (dram_.entry_of(above, chain.shard) != kNone) continue;
    const BlockId block = find(chain.space, chain.group, chain.keys[at]);
    if (block == kNone) break;
    promoter.demand(block, chain.now);
    first_is_coming |= at == first;
  }
  return first_is_coming;
}

void LowerTier::offered(const Chain& chain, size_t count) {
  Tier& tier = volumes.tier();
  Stake stake{&tier, kDram};
  while (stake.claims.size() < count) stake.claim_next(chain, kNone);
  tier.policy().offered(chain.stretch(tier, stake.claims), chain.hints());
  tier.policy().used(stake.claims);
  stake.drop_claims();
}

Time LowerTier::advance(Time now) {
  volumes.watch(now);
  const Time next = std::min(promoter.advance(now), write_behind.advance(now));
  return std::min(next, volumes.watch(now));
}

void LowerTier::finish(uint64_t job, Outcome outcome, Time now) {
  const Flight flight = volumes.land(job);
  outcome.checksums.resize(flight.moves.size());
  if (flight.direction == kReading) {
    promoter.land(flight, outcome.checksums, now);
  } else {
    write_behind.land(flight, outcome);
  }
}

LowerStats LowerTier::stats() {
  LowerStats stats{
      volumes.tier().stats(), {}, write_behind.backlog(), write_behind.skipped_blocks()};
  for (size_t volume = 0; volume < volumes.size(); ++volume) {
    stats.volumes.push_back(volumes[volume]);
    stats.volumes.back().used_bytes =
        uint64_t{volumes.tier().pages(volume).used_pages()} * kLowerPageBytes;
  }
  return stats;
}

// When holds, or one long prefix, fill DRAM, any block that is safe below may go: it is still a
// hit.
bool LowerTier::spill() {
  const BlockIndex& index = dram_.index();
  for (size_t probes = std::min(index.id_limit(), kMaxSpillProbes); probes > 0; --probes) {
    spill_at_ = (spill_at_ + 1) % index.id_limit();
    const Block& block = index[spill_at_];
    if (!block.resident() || promoter.fresh(spill_at_)) continue;
    bool in_use = false;
    dram_.for_each_entry(spill_at_, [&](EntryId id) {
      in_use |= dram_.entries()[id].pins > 0 || dram_.entries()[id].lent;
    });
    if (in_use) continue;
    const EntryKey& key = dram_.entries()[block.first_entry].key;
    const BlockId copy = volumes.tier().index().find(block.group, block.hash);
    if (!volumes.has(copy, namespaces_.of(key).shards_needed[key.group])) continue;
    dram_.evict(spill_at_);
    return true;
  }
  return false;
}

}  // namespace ucmd
