#include "cache/grant.h"

#include <algorithm>

namespace ucmd {

BlockId Stake::claim_next(const Chain& chain, BlockId found) {
  BlockIndex& index = tier->index();
  const Hash& key = chain.keys[claims.size()];
  const BlockId block = found != kNone ? found : index.find_or_add(chain.group_id(), key);
  tier->claim(block);
  if (chain.linked() && index[block].parent == kNone) {
    if (!claims.empty()) {
      index.link(block, claims.back());
    } else if (chain.parent != nullptr) {
      const BlockId parent = index.find_or_add(chain.group_id(), *chain.parent);
      tier->claim(parent);  // Should the link be ignored, the unclaim removes an unknown parent.
      index.link(block, parent);
      tier->unclaim(parent);
    }
  }
  claims.push_back(block);
  return block;
}

void Stake::pin_for_reading(uint32_t position, EntryId entry) {
  tier->pin(entry);
  pins.push_back({position, entry, false});
  pinned_bytes += tier->padded(tier->entries()[entry].key.bytes);
}

size_t Stake::reserve(const Chain& chain, std::span<const uint32_t> positions) {
  const uint32_t bytes = chain.block_bytes();
  if (bytes > tier->capacity_bytes()) return 0;
  // Evicting for the whole batch first lets the freed pages merge, so the copies are long.
  tier->make_room(positions.size() * tier->pages_for(bytes));
  size_t reserved = 0;
  for (const uint32_t position : positions) {
    const Hash* parent = position > 0 ? &chain.keys[position - 1] : chain.parent;
    const EntryId entry = tier->create({chain.space.spec.digest, chain.keys[position],
                                        parent && chain.linked() ? *parent : Hash{}, chain.group,
                                        chain.shard, bytes});
    if (entry == kNone) break;
    pins.push_back({position, entry, true});
    pinned_bytes += tier->padded(bytes);
    ++reserved;
  }
  return reserved;
}

void Stake::truncate(uint32_t position) {
  std::erase_if(pins, [&](const Pin& pin) {
    if (pin.position < position) return false;
    pinned_bytes -= tier->padded(tier->entries()[pin.entry].key.bytes);
    tier->unpin(pin.entry);
    return true;
  });
  drop_claims_from(position);
}

void Stake::drop_claims_from(size_t position) {
  for (; claims.size() > position; claims.pop_back()) tier->unclaim(claims.back());
}

void Grant::go_stale() {
  for (Stake& stake : stakes) stake.drop_claims();
  deadline = Time::max();
}

void Grant::truncate(uint32_t position) {
  for (Stake& stake : stakes) stake.truncate(position);
  count = position;
}

void Grant::describe(std::vector<Placement>& placements) {
  placements.clear();
  for (const Stake& stake : stakes) {
    for (const Stake::Pin& pin : stake.pins) {
      stake.tier->entries().for_each_extent(pin.entry, [&](Extent extent) {
        placements.push_back({pin.position, stake.place, pin.writing, extent.first, extent.count});
      });
    }
  }
  if (placements.size() <= kMaxGrantPlacements) return;
  std::ranges::stable_sort(placements, {}, &Placement::position);
  truncate(placements[kMaxGrantPlacements].position);
  std::erase_if(placements, [&](const Placement& each) { return each.position >= count; });
}

}  // namespace ucmd
