// The part of Cache that says where a prefix is, brings it into DRAM, and keeps it there.

#include "cache/cache.h"

namespace ucmd {

std::vector<BlockTier> Cache::locate(Attachment& client, const Request& request,
                                     std::span<const Hash> keys) {
  const Namespace& space = space_of(client, request);
  evict_expired(space, keys);
  const size_t length = matcher_.run(space, keys, {});
  std::vector<BlockTier> slowest(length, BlockTier::kHbm);
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    for (size_t at = 0; at < length; ++at) {
      const BlockTier found = tier_of(space, group, keys[at]);
      const bool needed = at >= window_start(space.spec.groups[group], length);
      if (needed || space.spec.groups.size() == 1) slowest[at] = std::max(slowest[at], found);
    }
  }
  return slowest;
}

BlockTier Cache::tier_of(const Namespace& space, size_t group, const Hash& key) {
  const GroupId group_id = space.first_group + group;
  if (dram().is_whole(dram().index().find(group_id, key))) {
    for (uint32_t pools = serving_pools_; pools != 0; pools &= pools - 1) {
      const Tier& pool = *tiers_[std::countr_zero(pools)];
      const uint32_t shards = pool.shards_of(pool.index().find(group_id, key), space.spec.digest);
      if (shards == space.shards_needed[group]) return BlockTier::kHbm;
    }
    return BlockTier::kDram;
  }
  const BackendId backend = tiering_ ? tiering_->at.locate(space, group, key) : kNowhere;
  if (backend == kNowhere) return BlockTier::kUnneeded;
  return Backends::is_drive(backend) ? BlockTier::kSsd : BlockTier::kStore;
}

std::vector<uint8_t> Cache::tiers_of(const Hash& family, std::span<const Hash> keys) {
  std::vector<uint8_t> tiers(keys.size());
  const Namespace* space = namespaces_.of_family(family);
  if (space == nullptr) return tiers;
  const auto& groups = space->spec.groups;
  const bool any_full = std::ranges::count(groups, 0u, &GroupSpec::window) > 0;
  auto is_whole_in = [&](const Tier& tier, const Hash& key) {
    for (size_t group = 0; group < groups.size(); ++group) {
      if (any_full && groups[group].window > 0) continue;
      if (!tier.is_whole(tier.index().find(space->first_group + group, key))) return false;
    }
    return true;
  };
  for (size_t i = 0; i < keys.size(); ++i) {
    if (is_whole_in(dram(), keys[i])) tiers[i] |= kInDram;
    if (drives() && is_whole_in(drives()->tier, keys[i])) tiers[i] |= kOnSsd;
  }
  return tiers;
}

Reply Cache::prefetch(Attachment& client, const Request& request, std::span<const Hash> keys,
                      Time now) {
  const Namespace& space = space_of(client, request);
  const auto& groups = space.spec.groups;
  evict_expired(space, keys);
  size_t length = matcher_.run(space, keys, {});
  const size_t most = tiering_ ? tiering_->reader.warm_length(space) : 0;
  size_t in_dram = length, reads = 0;
  std::vector<BlockId> present;
  for (size_t group = 0; group < groups.size(); ++group) {
    const size_t first = present.size();
    for (size_t at = window_start(groups[group], length); at < length; ++at) {
      const BlockId block = dram().index().find(space.first_group + group, keys[at]);
      if (dram().is_whole(block)) {
        present.push_back(block);
        continue;
      }
      in_dram = space.spec.windowed() ? 0 : std::min(in_dram, at);
      if (at >= most && groups[group].window == 0) break;
      reads += tiering_->reader.want(space, group, keys[at], at > 0 ? &keys[at - 1] : nullptr,
                                     Reader::kWarm, now);
    }
    dram().policy().used(std::span(present).subspan(first));
  }
  return {.verdict = reads > 0 ? Verdict::kPending : Verdict::kEnd,
          .count = static_cast<uint32_t>(in_dram),
          .present = static_cast<uint32_t>(present.size())};
}

uint32_t Cache::pin(Attachment& client, const Request& request, std::span<const Hash> keys,
                    Time now) {
  const Namespace& space = space_of(client, request);
  if (request.pin_milliseconds == 0) return pins_.unpin(PinnedPrefixes::id_of(space, keys));
  if (is_purging(space, request.salt)) return 0;
  const uint64_t until = wall_milliseconds() + request.pin_milliseconds;
  const size_t count = pins_.pin(space, keys, request.salt, until);
  if (tiering_) prefetch(client, request, keys.first(count), now);
  return count;
}

// A sweep removes blocks before they are too old. This is for when it has not come in time.
void Cache::evict_expired(const Namespace& space, std::span<const Hash> keys) {
  if (!namespaces_.retention.sweep_is_late()) return;
  for (Tier* tier : {&dram(), drives() ? &drives()->tier : nullptr}) {
    for (size_t group = 0; tier && group < space.spec.groups.size(); ++group) {
      for (const Hash& key : keys) {
        const BlockId block = tier->index().find(space.first_group + group, key);
        if (block == kNone) continue;
        if (tier->has_refused(tier->index()[block].first_entry, namespaces_.retention)) {
          tier->evict(block);
        }
      }
    }
  }
}

}  // namespace ucmd
