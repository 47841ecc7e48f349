#include "cache/block_index.h"

#include <algorithm>
#include <array>
#include <cassert>

namespace ucmd {

BlockIndex::BlockIndex() : slots_(1024) {}

BlockId BlockIndex::find(GroupId group, const Hash& hash) const {
  const uint32_t tag = tag_of(group, hash);
  const Table& slots = is_in_old_table(tag) ? old_slots_ : slots_;
  const size_t mask = slots.size() - 1;
  for (size_t at = tag & mask; slots[at].used(); at = (at + 1) & mask) {
    if (slots[at].tag != tag) continue;
    const Block& block = blocks_[slots[at].id()];
    if (block.hash == hash && block.group == group) return slots[at].id();
  }
  return kNone;
}

void BlockIndex::find_many(GroupId group, std::span<const Hash> hashes,
                           std::span<BlockId> found) const {
  old_slots_.empty() ? find_all<false>(group, hashes, found) : find_all<true>(group, hashes, found);
}

template <bool kGrowing>
void BlockIndex::find_all(GroupId group, std::span<const Hash> hashes,
                          std::span<BlockId> found) const {
  // Indexed, since a branch on the table could not be predicted.
  const std::array tables{slots_.data(), old_slots_.data()};
  const std::array masks{slots_.size() - 1, old_slots_.size() - 1};
  auto table_of = [&](uint32_t tag) {
    const bool old = kGrowing && (tag & masks[1]) >= moved_homes_;
    return std::pair(tables[old], masks[old]);
  };
  // Three stages run this many keys apart: fetch the slot, fetch the block, compare.
  constexpr size_t kLead = 32;
  std::array<uint32_t, 2 * kLead> tags;
  const size_t count = hashes.size();
  for (size_t step = 0; step < count + 2 * kLead; ++step) {
    if (step < count) {
      const uint32_t tag = tags[step % tags.size()] = tag_of(group, hashes[step]);
      const auto [slots, mask] = table_of(tag);
      __builtin_prefetch(&slots[tag & mask]);
    }
    if (const size_t i = step - kLead; i < count) {
      const uint32_t tag = tags[i % tags.size()];
      const auto [slots, mask] = table_of(tag);
      size_t at = tag & mask;
      while (slots[at].used() && slots[at].tag != tag) at = (at + 1) & mask;
      found[i] = slots[at].id();
      if (found[i] != kNone) {
        __builtin_prefetch(&blocks_[found[i]]);
        __builtin_prefetch(&blocks_[found[i]].whole);
      }
    }
    if (const size_t i = step - 2 * kLead; i < count && found[i] != kNone) {
      const Block& block = blocks_[found[i]];
      if (block.hash != hashes[i] || block.group != group) found[i] = find(group, hashes[i]);
    }
  }
}

void BlockIndex::prefetch(BlockId id) const {
  const uint32_t tag = tag_of(blocks_[id].group, blocks_[id].hash);
  const Table& slots = is_in_old_table(tag) ? old_slots_ : slots_;
  __builtin_prefetch(&slots[tag & (slots.size() - 1)]);
}

BlockId BlockIndex::find_or_add(GroupId group, const Hash& hash) {
  if (const BlockId id = find(group, hash); id != kNone) return id;
  if (++size_ > slots_.size() / 2) start_doubling();
  if (!old_slots_.empty()) move_some_slots();
  BlockId id = first_free_;
  if (id == kNone) {
    id = blocks_.size();
    blocks_.emplace_back();
  } else {
    first_free_ = blocks_[id].parent;
  }
  blocks_[id] = {.hash = hash, .group = group};
  const uint32_t tag = tag_of(group, hash);
  place(table_of(tag), {tag, ~id});
  return id;
}

void BlockIndex::start_doubling() {
  assert(old_slots_.empty());
  old_slots_ = std::exchange(slots_, Table(slots_.size() * 2));
  moved_homes_ = 0;
  const size_t half = old_slots_.size(), half_bytes = half * sizeof(Slot);
  if (2 * half_bytes < kHugePageBytes) return;
  // Both halves fill from their starts, which get a head start in being backed.
  back_soon(slots_.data(), half_bytes);
  back_soon(slots_.data() + half, half_bytes);
  additions_before_moving_ = std::min<size_t>(half / 16, 1 << 16);
}

// What has moved stays in the old table too, where it is never looked for, so that the probes of
// other keys still pass over it. The old table ends before it is much fuller than half.
void BlockIndex::move_some_slots() {
  if (additions_before_moving_ > 0) {
    --additions_before_moving_;
    return;
  }
  constexpr size_t kHomes = 32;
  const size_t mask = old_slots_.size() - 1, end = moved_homes_ + kHomes;
  for (size_t at = moved_homes_; at < end || old_slots_[at & mask].used(); ++at) {
    const Slot slot = old_slots_[at & mask];
    if (slot.used() && (slot.tag & mask) - moved_homes_ < kHomes) place(slots_, slot);
  }
  moved_homes_ = end;
  if (moved_homes_ == old_slots_.size()) old_slots_ = Table();
}

void BlockIndex::remove_slot(BlockId id) {
  const Block& block = blocks_[id];
  const uint32_t tag = tag_of(block.group, block.hash);
  Table& table = table_of(tag);
  Slot* const slots = table.data();
  const size_t mask = table.size() - 1;
  size_t gap = tag & mask;
  while (slots[gap].id() != id || slots[gap].tag != tag) gap = (gap + 1) & mask;
  // Close the gap, so that probes need no tombstones.
  for (size_t at = (gap + 1) & mask; slots[at].used(); at = (at + 1) & mask) {
    if (((at - slots[at].tag) & mask) >= ((at - gap) & mask)) {
      slots[gap] = slots[at];
      gap = at;
    }
  }
  slots[gap] = {};
}

void BlockIndex::regroup(BlockId id, GroupId group) {
  // It counts as an addition, or the old table could fill before its keys have moved.
  if (!old_slots_.empty()) move_some_slots();
  remove_slot(id);
  blocks_[id].group = group;
  const uint32_t tag = tag_of(group, blocks_[id].hash);
  place(table_of(tag), {tag, ~id});
}

BlockId BlockIndex::erase(BlockId id) {
  Block& block = blocks_[id];
  assert(block.unused() && block.group != kNone);
  remove_slot(id);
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

void BlockIndex::place(Table& table, Slot slot) {
  const size_t mask = table.size() - 1;
  size_t at = slot.tag & mask;
  while (table[at].used()) at = (at + 1) & mask;
  table[at] = slot;
}

}  // namespace ucmd
