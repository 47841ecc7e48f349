#include "cache/tier.h"

#include <algorithm>
#include <cassert>
#include <numeric>

namespace ucmd {
namespace {

std::vector<uint32_t> volumes_of(const TierOptions& options) {
  return options.volumes.empty() ? std::vector{options.pages} : options.volumes;
}

PolicyLimits limits_of(const TierOptions& options) {
  const auto volumes = volumes_of(options);
  const uint64_t capacity_bytes =
      std::accumulate(volumes.begin(), volumes.end(), uint64_t{0}) * options.page_bytes;
  return {capacity_bytes, options.history_bytes.value_or(default_history_bytes(capacity_bytes))};
}

}  // namespace

Tier::Tier(const TierOptions& options)
    : options_(options),
      page_bytes_(options.page_bytes),
      limits_(limits_of(options)),
      entries_(options.table_descriptor, options.pages),
      policy_(make_policy(options.policy, index_, limits_)) {
  for (const uint32_t pages : volumes_of(options)) volumes_.emplace_back(pages);
}

void Tier::resize(uint32_t pages) {
  TierOptions options = options_;
  options.pages = pages;
  resize(options);
}

void Tier::resize(const TierOptions& options) {
  entries_.grow(options.pages);
  options_ = options;
  const auto volumes = volumes_of(options);
  while (volumes_.size() < volumes.size()) volumes_.emplace_back(0);
  for (size_t at = 0; at < volumes.size(); ++at) volumes_[at].set_total(volumes[at]);
  limits_ = limits_of(options);
  if (limits_.capacity_bytes > 0) policy_->resized(limits_);
}

void Tier::set_quotas(std::span<const double> shares, Quotas::QuotaOf quota_of) {
  if (Quotas* old = std::exchange(quotas_, nullptr)) policy_ = old->take_inner();
  if (shares.empty()) return;
  auto bytes_of = [this](BlockId block) {
    uint64_t bytes = 0;
    for_each_entry(block, [&](EntryId id) { bytes += padded(entries_[id].key.bytes); });
    return bytes;
  };
  auto quotas = std::make_unique<Quotas>(std::move(policy_), index_, shares, capacity_bytes(),
                                         std::move(quota_of), bytes_of);
  quotas_ = quotas.get();
  policy_ = std::move(quotas);
}

TierStats Tier::stats() const {
  TierStats stats = stats_;
  stats.capacity_bytes = capacity_bytes();
  for (const PageAllocator& volume : volumes_) {
    stats.used_bytes += uint64_t{volume.used_pages()} * page_bytes_;
  }
  stats.history_bytes = policy_->history_bytes();
  stats.history_limit_bytes = limits_.history_bytes;
  return stats;
}

BlockId Tier::claim(GroupId group, const Hash& hash, const Hash* parent_hash) {
  const BlockId block = index_.find_or_add(group, hash);
  claim(block);
  if (parent_hash != nullptr && index_[block].parent == kNone) {
    const BlockId parent = index_.find_or_add(group, *parent_hash);
    claim(parent);  // Should the link be ignored, the unclaim removes an unknown parent.
    index_.link(block, parent);
    unclaim(parent);
  }
  return block;
}

EntryId Tier::entry_of(BlockId block, const Hash& space, uint16_t shard) const {
  for (EntryId id = block == kNone ? kNone : index_[block].first_entry; id != kNone;
       id = entries_[id].next) {
    if (entries_[id].key.shard == shard && entries_[id].key.space == space) return id;
  }
  return kNone;
}

uint32_t Tier::shards_of(BlockId block, const Hash& space) const {
  uint32_t shards = 0;
  if (block == kNone) return shards;
  for_each_entry(block, [&](EntryId id) { shards += entries_[id].key.space == space; });
  return shards;
}

bool Tier::has_refused(EntryId entry, const Retention& retention) const {
  while (entry != kNone && !retention.refuses(entries_[entry].stamp)) entry = entries_[entry].next;
  return entry != kNone;
}

bool Tier::evict_one() {
  const BlockId victim = policy_->victim();
  if (victim == kNone) return (spill && spill()) || (give_way && give_way());
  assert(index_[victim].evictable());
  // A prefix goes from its tail, so the victim's ancestors are likely to follow it.
  BlockId later = victim;
  for (int step = 0; step < 6 && later != kNone; ++step) later = index_[later].parent;
  if (later != kNone) {
    index_.prefetch(later);
    policy_->prefetch(later);
  }
  if (on_victim) on_victim(victim);
  evict(victim);
  return true;
}

bool Tier::make_room(uint64_t pages) {
  while (volumes_[0].free_pages() < pages) {
    if (!evict_one()) return false;
  }
  return true;
}

EntryId Tier::create(const EntryKey& key, const Stamp& stamp, uint8_t volume) {
  PageAllocator& pages = volumes_[volume];
  uint32_t wanted = pages_for(key.bytes);
  if (wanted > pages.free_pages()) return kNone;
  extents_.clear();
  for (; wanted > 0; wanted -= extents_.back().count) extents_.push_back(pages.take(wanted));
  return record(key, stamp, volume);
}

EntryId Tier::create_at(const EntryKey& key, const Stamp& stamp, uint8_t volume,
                        std::span<const Extent> extents) {
  extents_.clear();
  uint64_t pages = 0;
  for (const Extent& extent : extents) {
    if (!volumes_[volume].take_exactly(extent)) break;
    extents_.push_back(extent);
    pages += extent.count;
  }
  return record(key, stamp, volume,
                extents_.size() == extents.size() && pages > 0 && pages <= pages_for(key.bytes));
}

// Gives the pages in `extents_` to a new entry, or else back.
EntryId Tier::record(const EntryKey& key, const Stamp& stamp, uint8_t volume, bool acceptable) {
  const EntryId entry = acceptable ? entries_.add(key, stamp, extents_) : kNone;
  if (entry == kNone) {
    for (const Extent& extent : extents_) volumes_[volume].give_back(extent);
  } else {
    entries_[entry].volume = volume;
    for (const Extent& extent : extents_) {
      pages_ever_used_ = std::max(pages_ever_used_, extent.first + extent.count);
    }
  }
  return entry;
}

bool Tier::publish(BlockId id, EntryId entry_id, uint32_t shards_needed) {
  Entry& entry = entries_[entry_id];
  if (serves(id, entry.key.space, entry.key.shard) || index_[id].shards == UINT16_MAX) return false;
  Block& block = index_[id];
  assert(block.claims > 0);
  entry.state.store(EntryState::kPublished, std::memory_order_release);
  entry.next = std::exchange(block.first_entry, entry_id);
  stats_.payload_bytes += entry.key.bytes;
  listed_bytes_ += padded(entry.key.bytes);
  if (++block.shards == 1) {
    ++stats_.blocks;
    policy_->added(id, padded(entry.key.bytes));
  } else {
    policy_->grew(id, padded(entry.key.bytes));
  }
  if (block.shards >= shards_needed && shards_of(id, entry.key.space) == shards_needed) {
    if (block.shards > shards_needed) keep_only(id, entry.key.space);
    block.whole = true;
  }
  return true;
}

void Tier::keep_only(BlockId id, const Hash& space) {
  Block& block = index_[id];
  policy_->removed(id);  // A policy knows of no way for a block to shrink.
  uint64_t bytes = 0;
  for (EntryId* link = &block.first_entry; *link != kNone;) {
    Entry& entry = entries_[*link];
    if (entry.key.space == space) {
      bytes += padded(entry.key.bytes);
      link = &entry.next;
    } else {
      --block.shards;
      withdraw(block, std::exchange(*link, entry.next));
    }
  }
  policy_->added(id, bytes);
}

// The old one goes first, since the next daemon would refuse a table that lists a key twice.
void Tier::replace(BlockId block, EntryId old, EntryId copy) {
  EntryId* link = &index_[block].first_entry;
  while (*link != old) link = &entries_[*link].next;
  *link = copy;
  entries_[copy].next = entries_[old].next;
  entries_[old].state = EntryState::kUnlisted;
  entries_[copy].state = EntryState::kPublished;
  destroy_if_unused(old);
}

void Tier::pin(EntryId id, Owners owner) {
  entries_[id].owners |= owner;
  if (entries_[id].pins++ == 0) stats_.held_bytes += padded(entries_[id].key.bytes);
}

void Tier::unpin(EntryId id) {
  Entry& entry = entries_[id];
  assert(entry.pins > 0);
  if (--entry.pins > 0) return;
  entry.owners = 0;
  stats_.held_bytes -= padded(entry.key.bytes);
  destroy_if_unused(id);
}

void Tier::evict(BlockId id) {
  Block& block = index_[id];
  if (!block.resident()) return;
  policy_->removed(id);
  for (EntryId next = std::exchange(block.first_entry, kNone); next != kNone;) {
    withdraw(block, std::exchange(next, entries_[next].next));
  }
  block.shards = 0;
  block.whole = false;
  --stats_.blocks;
  ++stats_.evicted_blocks;
  settle(id);
}

void Tier::withdraw(const Block& block, EntryId id) {
  Entry& entry = entries_[id];
  entry.state.store(EntryState::kUnlisted, std::memory_order_relaxed);
  // A crash must not find the record published once its key or pages begin to change.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  stats_.payload_bytes -= entry.key.bytes;
  listed_bytes_ -= padded(entry.key.bytes);
  if (on_withdraw) on_withdraw(block, entry);
  destroy_if_unused(id);
}

void Tier::regroup(GroupId from, GroupId to, size_t count) {
  for (BlockId id = 0; id < index_.id_limit(); ++id) {
    const GroupId group = index_[id].group - from;
    if (index_[id].group == kNone || group >= count) continue;
    index_.find(to + group, index_[id].hash) == kNone ? index_.regroup(id, to + group) : evict(id);
  }
}

// Follows up on a block's loss of a claim, a child or its entries.
void Tier::settle(BlockId block) {
  while (block != kNone && index_[block].unused()) block = index_.erase(block);
  if (block != kNone && index_[block].evictable()) policy_->became_evictable(block);
}

void Tier::destroy_if_unused(EntryId id) {
  const Entry& entry = entries_[id];
  if (entry.published() || entry.pins > 0) return;
  entries_.for_each_extent(id, [&](Extent extent) { volumes_[entry.volume].give_back(extent); });
  entries_.remove(id);
}

}  // namespace ucmd
