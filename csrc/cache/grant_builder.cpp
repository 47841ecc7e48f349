#include "cache/grant_builder.h"

#include <algorithm>

namespace ucmd {
namespace {

constexpr uint64_t kGrantShare = 16;  // One grant takes at most this fraction of a tier.

size_t allowed_blocks(const Attachment& client, const Lease& lease, uint64_t padded,
                      uint64_t max_bytes) {
  const uint64_t capacity = lease.tier->capacity_bytes();
  const uint64_t pinned = client.pinned_bytes(lease.place);
  const uint64_t share = std::max(capacity / kClientShare, padded);
  const uint64_t per_grant = std::max(std::min(capacity / kGrantShare, max_bytes), padded);
  return std::min(per_grant, share - std::min(share, pinned)) / padded;
}

}  // namespace

GrantBuilder::GrantBuilder(const Attachment& client, const Request& request, const Chain& chain,
                           std::vector<Lease> tiers, Grant& grant)
    : client_(client),
      chain_(chain),
      grant_(grant),
      has_home_pool_(tiers.size() > 1 && tiers[1].place == request.home_pool) {
  grant.leases = std::move(tiers);
  for (const Lease& lease : grant.leases) {
    const uint64_t max_bytes = lease.place == kDram ? request.max_dram_bytes : UINT64_MAX;
    Allowance& allowance = allowances_.emplace_back(
        Allowance{allowed_blocks(client, lease, lease.tier->padded(chain.block_bytes()), max_bytes),
                  std::vector<BlockId>(chain.keys.size())});
    lease.tier->index().find_many(chain.group_id(), chain.keys, allowance.found);
  }
}

// Returns false if the block is not of the request's source.
bool GrantBuilder::find_entries(BlockId block) {
  const Tier& dram = *grant_.leases[0].tier;
  const Request& request = chain_.request;
  entries_.clear();
  if (request.source_shards.none()) {
    const EntryId own = dram.entry_of(block, chain_.space.spec.digest, chain_.shard);
    if (own != kNone) entries_.push_back(own);
  } else if (dram.is_whole(block) && dram.key_of(block).space == request.source) {
    dram.for_each_entry(block, [&](EntryId id) {
      if (request.source_shards[dram.entries()[id].key.shard]) entries_.push_back(id);
    });
    if (entries_.size() != request.source_shards.count()) entries_.clear();
    std::ranges::sort(entries_, {}, [&](EntryId id) { return dram.entries()[id].key.shard; });
  }
  return !entries_.empty();
}

Verdict GrantBuilder::acquire() {
  std::vector<Lease>& leases = grant_.leases;
  const Tier& dram = *leases[0].tier;
  auto entry_in = [&](size_t pool, uint32_t position) {
    const BlockId block = allowances_[pool].found[position];
    return leases[pool].tier->entry_of(block, chain_.space.spec.digest, chain_.shard);
  };
  Verdict verdict = Verdict::kMore;
  std::vector<uint32_t> not_at_home;
  const size_t end = std::min(chain_.keys.size(), home_allowance());
  uint32_t position = 0;
  for (; position < end; ++position) {
    const BlockId block = allowances_[0].found[position];
    if (!chain_.is_served(dram, block)) {
      verdict = Verdict::kEnd;
      break;
    }
    size_t source = 1;
    while (source < leases.size() && entry_in(source, position) == kNone) ++source;
    // A pool with no allowance left ends the grant, since the next one reads it faster than DRAM.
    if (source == leases.size() || (position == 0 && allowances_[source].blocks == 0)) source = 0;
    if (source == 0 && !find_entries(block)) {
      other_source_ = dram.is_whole(block) ? dram.key_of(block).space : chain_.space.spec.digest;
      if (position == 0) verdict = Verdict::kOtherSource;
      break;
    }
    if (source == 0 && leases[0].pins.empty() && chain_.request.source_shards.any()) {
      uint64_t padded = 0;  // It pins whole entries, however little of them it reads.
      for (const EntryId id : entries_) padded += dram.padded(dram.entries()[id].key.bytes);
      allowances_[0].blocks =
          allowed_blocks(client_, leases[0], padded, chain_.request.max_dram_bytes);
    }
    if (allowances_[source].blocks == 0) {
      if (position == 0) verdict = Verdict::kBusy;
      break;
    }
    --allowances_[source].blocks;
    if (source > 0) entries_.assign(1, entry_in(source, position));
    for (const EntryId entry : entries_) leases[source].pin_for_reading(position, entry);
    leases[0].claim_next(chain_, block);
    if (has_home_pool_ && entry_in(1, position) == kNone) not_at_home.push_back(position);
  }
  grant_.count = position;
  if (has_home_pool_) fill_home_pool(std::move(not_at_home));
  return verdict;
}

Verdict GrantBuilder::reserve(const Drives* drives) {
  Lease& dram = grant_.leases[0];
  Verdict verdict = Verdict::kMore;
  std::vector<uint32_t> missing;
  const size_t most_missing = std::min(allowances_[0].blocks, home_allowance());
  const size_t end = std::min(chain_.keys.size(), grant_.admission.keys);
  uint32_t position = 0;
  for (; position < end; ++position) {
    const BlockId found = allowances_[0].found[position];
    if (!chain_.is_served(*dram.tier, found) &&
        !(drives && drives->has_sound_copy(chain_.space, chain_.group, chain_.keys[position]))) {
      if (missing.size() == most_missing) {
        if (position == 0) verdict = Verdict::kBusy;
        break;
      }
      missing.push_back(position);
    }
    dram.claim_next(chain_, found);
  }
  grant_.count = position;
  if (position == end && end < chain_.keys.size()) verdict = Verdict::kEnd;
  if (const size_t reserved = dram.reserve(chain_, missing); reserved < missing.size()) {
    grant_.truncate(missing[reserved]);
    missing.resize(reserved);
    verdict = Verdict::kEnd;
  }
  if (has_home_pool_) fill_home_pool(std::move(missing));
  return verdict;
}

// A grant with more blocks than this would leave a gap in the home pool's copy of the prefix.
size_t GrantBuilder::home_allowance() const {
  return has_home_pool_ && allowances_[1].blocks > 0 ? allowances_[1].blocks : SIZE_MAX;
}

// The pool takes as many of the blocks as it has room for; the transfer does not depend on it.
void GrantBuilder::fill_home_pool(std::vector<uint32_t> positions) {
  Lease& home = grant_.leases[1];
  for (uint32_t position = 0; position < grant_.count; ++position) {
    // A store has evicted from DRAM, and so from the pool, since the pool was searched.
    home.claim_next(chain_, grant_.storing ? kNone : allowances_[1].found[position]);
  }
  // A pool sees no lookups, so to its policy a load is the request.
  if (!grant_.storing && grant_.count > 0) {
    home.tier->policy().requested(chain_.stretch(*home.tier, home.claims));
  }
  positions.resize(std::min(positions.size(), allowances_[1].blocks));
  home.reserve(chain_, positions);
}

}  // namespace ucmd
