#include "cache/grant.h"

#include <algorithm>

namespace ucmd {

size_t leading_group(const Namespace& space) {
  const auto& groups = space.spec.groups;
  return (std::ranges::find(groups, 0u, &GroupSpec::window) - groups.begin()) % groups.size();
}

bool Chain::in_first_shard() const {
  const auto earlier = std::span(space.spec.groups[group].shard_bytes).first(shard);
  return std::ranges::all_of(earlier, [](uint32_t bytes) { return bytes == 0; });
}

Stretch Chain::stretch(const Tier& tier, std::span<const BlockId> blocks) const {
  const uint64_t end = uint64_t{request.first_position} + blocks.size();
  return {.group = group_id(),
          .linked = linked(),
          .keys = keys.first(blocks.size()),
          .blocks = blocks,
          .block_bytes = tier.padded(space.group_bytes[group]),
          .position_bytes = tier.padded(space.position_bytes),
          .keys_before = request.first_position,
          .keys_after = static_cast<uint32_t>(std::max<uint64_t>(request.transfer_keys, end) - end),
          .now = now};
}

StoreHints Chain::hints() const {
  return {.task = text_of(request.task),
          .decoded_keys = request.decoded_keys,
          .continues = continues || request.first_position > 0};
}

uint32_t Chain::saved_by(uint32_t count) const {
  if (request.flags & kHandoff || !in_first_shard() || group != leading_group(space)) return 0;
  if (space.spec.groups[group].window == 0) return count;
  return request.first_position + count == request.transfer_keys ? request.transfer_keys : 0;
}

BlockId Lease::claim_next(const Chain& chain, BlockId found) {
  const Hash& key = chain.keys[claims.size()];
  BlockId block = found;
  if (block == kNone || claims.empty()) {
    block = tier->claim(chain.group_id(), key,
                        claims.empty() && chain.linked() ? chain.parent : nullptr);
  } else {
    tier->claim(block);
  }
  if (chain.linked() && !claims.empty()) tier->index().link(block, claims.back());
  claims.push_back(block);
  return block;
}

void Lease::pin_for_reading(uint32_t position, EntryId entry) {
  tier->pin(entry, owner);
  pins.push_back({position, entry, false});
  pinned_bytes += tier->padded(tier->entries()[entry].key.bytes);
}

size_t Lease::reserve(const Chain& chain, std::span<const uint32_t> positions) {
  const uint32_t bytes = chain.block_bytes();
  if (bytes > tier->capacity_bytes() || claims.empty()) return 0;
  tier->policy().offered(chain.stretch(*tier, claims), chain.hints());
  // Evicting for the whole batch first lets the freed pages merge, so the copies are long.
  uint64_t admitted = 0;
  while (admitted < positions.size() && tier->make_room((admitted + 1) * tier->pages_for(bytes))) {
    ++admitted;
  }
  size_t reserved = 0;
  const Stamp stamp{chain.request.salt, wall_milliseconds()};
  for (const uint32_t position : positions.first(admitted)) {
    const Hash* parent = position > 0 ? &chain.keys[position - 1] : chain.parent;
    const EntryId entry =
        tier->create({chain.space.spec.digest, chain.keys[position],
                      parent && chain.linked() ? *parent : Hash{}, chain.group, chain.shard, bytes},
                     stamp);
    if (entry == kNone) break;
    tier->pin(entry, owner);
    pins.push_back({position, entry, true});
    pinned_bytes += tier->padded(bytes);
    ++reserved;
  }
  return reserved;
}

void Lease::truncate(uint32_t position) {
  std::erase_if(pins, [&](const Pin& pin) {
    if (pin.position < position) return false;
    pinned_bytes -= tier->padded(tier->entries()[pin.entry].key.bytes);
    tier->unpin(pin.entry);
    return true;
  });
  drop_claims_from(position);
}

void Lease::drop_claims_from(size_t position) {
  for (; claims.size() > position; claims.pop_back()) tier->unclaim(claims.back());
}

void Grant::go_stale() {
  for (Lease& lease : leases) lease.drop_claims();
  deadline = Time::max();
}

void Grant::truncate(uint32_t position) {
  for (Lease& lease : leases) lease.truncate(position);
  count = position;
}

void Grant::describe(std::vector<Placement>& placements) {
  placements.clear();
  for (const Lease& lease : leases) {
    for (const Lease::Pin& pin : lease.pins) {
      lease.tier->entries().for_each_extent(pin.entry, [&](Extent extent) {
        placements.push_back({pin.position, lease.place, pin.writing, extent.first, extent.count});
      });
    }
  }
  if (placements.size() <= kMaxGrantPlacements) return;
  std::ranges::stable_sort(placements, {}, &Placement::position);
  truncate(placements[kMaxGrantPlacements].position);
  std::erase_if(placements, [&](const Placement& each) { return each.position >= count; });
}

}  // namespace ucmd
