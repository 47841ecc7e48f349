#include "cache/tier.h"

#include <algorithm>
#include <cassert>

namespace ucmd {
namespace {

// With less, a small tier would forget a block before it came back.
constexpr uint64_t kLeastDefaultHistoryBytes = 2 << 20;

PolicyLimits limits_of(const TierOptions& options) {
  const uint64_t capacity_bytes = uint64_t{options.pages} * options.page_bytes;
  return {capacity_bytes, options.history_bytes.value_or(
                              std::max(capacity_bytes / 100, kLeastDefaultHistoryBytes))};
}

}  // namespace

Tier::Tier(const TierOptions& options)
    : page_bytes_(options.page_bytes),
      may_decline_(options.may_decline),
      limits_(limits_of(options)),
      pages_(options.pages),
      entries_(options.table_descriptor, options.pages),
      policy_(make_policy(options.policy, index_, limits_)) {}

TierStats Tier::stats() const {
  TierStats stats = stats_;
  stats.capacity_bytes = capacity_bytes();
  stats.used_bytes = capacity_bytes() - uint64_t{pages_.free_pages()} * page_bytes_;
  stats.history_bytes = policy_->history_bytes();
  stats.history_limit_bytes = limits_.history_bytes;
  return stats;
}

EntryId Tier::entry_of(BlockId block, uint16_t shard) const {
  EntryId entry = block == kNone ? kNone : index_[block].first_entry;
  while (entry != kNone && entries_[entry].key.shard != shard) entry = entries_[entry].next;
  return entry;
}

bool Tier::make_room(uint64_t pages, BlockId newcomer) {
  while (pages_.free_pages() < pages) {
    const BlockId victim = policy_->victim();
    if (victim == kNone) return false;
    if (may_decline_ && newcomer != kNone && !policy_->admits(newcomer, victim)) return false;
    assert(index_[victim].evictable());
    evict(victim);
  }
  return true;
}

EntryId Tier::create(const EntryKey& key) {
  uint32_t wanted = pages_for(key.bytes);
  if (wanted > pages_.free_pages()) return kNone;
  extents_.clear();
  for (; wanted > 0; wanted -= extents_.back().count) extents_.push_back(pages_.take(wanted));
  const EntryId entry = entries_.add(key, extents_);
  if (entry == kNone) {
    for (const Extent& extent : extents_) pages_.give_back(extent);
  } else {
    pin(entry);
  }
  return entry;
}

bool Tier::publish(BlockId id, EntryId entry_id) {
  Entry& entry = entries_[entry_id];
  if (entry_of(id, entry.key.shard) != kNone) return false;
  Block& block = index_[id];
  assert(block.claims > 0);
  entry.state.store(EntryState::kPublished, std::memory_order_release);
  entry.next = std::exchange(block.first_entry, entry_id);
  stats_.payload_bytes += entry.key.bytes;
  if (++block.shards == 1) {
    ++stats_.blocks;
    policy_->added(id, padded(entry.key.bytes));
  } else {
    policy_->grew(id, padded(entry.key.bytes));
  }
  return true;
}

void Tier::pin(EntryId id) {
  if (entries_[id].pins++ == 0) stats_.held_bytes += padded(entries_[id].key.bytes);
}

void Tier::unpin(EntryId id) {
  Entry& entry = entries_[id];
  assert(entry.pins > 0);
  if (--entry.pins > 0) return;
  stats_.held_bytes -= padded(entry.key.bytes);
  if (entry.state.load(std::memory_order_relaxed) == EntryState::kUnlisted) destroy(id);
}

void Tier::evict(BlockId id) {
  Block& block = index_[id];
  if (!block.resident()) return;
  policy_->removed(id);
  for (EntryId next = std::exchange(block.first_entry, kNone); next != kNone;) {
    const EntryId entry_id = std::exchange(next, entries_[next].next);
    Entry& entry = entries_[entry_id];
    entry.state.store(EntryState::kUnlisted, std::memory_order_relaxed);
    // A crash must not find the record published once its key or pages begin to change.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    stats_.payload_bytes -= entry.key.bytes;
    if (on_withdraw) on_withdraw(block, entry);
    if (entry.pins == 0) destroy(entry_id);
  }
  block.shards = 0;
  --stats_.blocks;
  ++stats_.evicted_blocks;
  settle(id);
}

// Follows up on a block's loss of a claim, a child or its entries.
void Tier::settle(BlockId block) {
  while (block != kNone && index_[block].unused()) block = index_.erase(block);
  if (block != kNone && index_[block].evictable()) policy_->became_evictable(block);
}

void Tier::destroy(EntryId entry) {
  entries_.for_each_extent(entry, [&](Extent extent) { pages_.give_back(extent); });
  entries_.remove(entry);
}

}  // namespace ucmd
