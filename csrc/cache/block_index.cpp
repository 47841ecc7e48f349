#include "cache/block_index.h"

#include <algorithm>
#include <array>
#include <cassert>

namespace ucmd {

BlockIndex::BlockIndex() : slots_(64) {}

BlockId BlockIndex::find(GroupId group, const Hash& hash) const {
  const uint32_t tag = tag_of(group, hash);
  for (size_t at = tag & mask(); slots_[at].id != kNone; at = (at + 1) & mask()) {
    if (slots_[at].tag != tag) continue;
    const Block& block = blocks_[slots_[at].id];
    if (block.hash == hash && block.group == group) return slots_[at].id;
  }
  return kNone;
}

void BlockIndex::find_many(GroupId group, std::span<const Hash> hashes,
                           std::span<BlockId> found) const {
  // Three stages run this many keys apart: fetch the slot, fetch the block, compare.
  constexpr size_t kLead = 32;
  std::array<uint32_t, 2 * kLead> tags;
  const size_t count = hashes.size();
  for (size_t step = 0; step < count + 2 * kLead; ++step) {
    if (step < count) {
      const uint32_t tag = tags[step % tags.size()] = tag_of(group, hashes[step]);
      __builtin_prefetch(&slots_[tag & mask()]);
    }
    if (const size_t i = step - kLead; i < count) {
      const uint32_t tag = tags[i % tags.size()];
      size_t at = tag & mask();
      while (slots_[at].id != kNone && slots_[at].tag != tag) at = (at + 1) & mask();
      found[i] = slots_[at].id;
      if (found[i] != kNone) {
        __builtin_prefetch(&blocks_[found[i]]);
        __builtin_prefetch(&blocks_[found[i]].shards);
      }
    }
    if (const size_t i = step - 2 * kLead; i < count && found[i] != kNone) {
      const Block& block = blocks_[found[i]];
      if (block.hash != hashes[i] || block.group != group) found[i] = find(group, hashes[i]);
    }
  }
}

BlockId BlockIndex::find_or_add(GroupId group, const Hash& hash) {
  if (const BlockId id = find(group, hash); id != kNone) return id;
  if (++size_ > slots_.size() / 2) {
    const auto old = std::exchange(slots_, HugeVector<Slot>(slots_.size() * 2));
    for (const Slot& slot : old) {
      if (slot.id != kNone) place(slot);
    }
  }
  BlockId id = first_free_;
  if (id == kNone) {
    id = blocks_.size();
    blocks_.emplace_back();
  } else {
    first_free_ = blocks_[id].parent;
  }
  blocks_[id] = {.hash = hash, .group = group};
  place({tag_of(group, hash), id});
  return id;
}

BlockId BlockIndex::erase(BlockId id) {
  Block& block = blocks_[id];
  assert(block.unused() && block.group != kNone);
  size_t gap = tag_of(block.group, block.hash) & mask();
  while (slots_[gap].id != id) gap = (gap + 1) & mask();
  // Close the gap, so that probes need no tombstones.
  for (size_t at = (gap + 1) & mask(); slots_[at].id != kNone; at = (at + 1) & mask()) {
    if (((at - slots_[at].tag) & mask()) >= ((at - gap) & mask())) {
      slots_[gap] = slots_[at];
      gap = at;
    }
  }
  slots_[gap] = {};
  --size_;
  if (id == shortcut_from_) shortcut_from_ = kNone;

  const BlockId parent = block.parent;
  if (parent != kNone) --blocks_[parent].children;
  block = {.hash = {}, .parent = std::exchange(first_free_, id)};
  return parent;
}

void BlockIndex::link(BlockId child, BlockId parent) {
  if (blocks_[child].parent != kNone || child == parent) return;
  if (blocks_[child].children > 0 && root_of(parent) == child) return;
  blocks_[child].parent = parent;
  ++blocks_[parent].children;
}

// Joining many short parts of one prefix would be quadratic if each walked all the way up.
BlockId BlockIndex::root_of(BlockId block) {
  BlockId top = block;
  for (BlockId above = block; above != kNone; above = blocks_[top].parent) {
    top = above == shortcut_from_ ? shortcut_to_ : above;
  }
  shortcut_from_ = block;
  return shortcut_to_ = top;
}

void BlockIndex::place(Slot slot) {
  size_t at = slot.tag & mask();
  while (slots_[at].id != kNone) at = (at + 1) & mask();
  slots_[at] = slot;
}

}  // namespace ucmd
