#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/entry_table.h"
#include "policy/quotas.h"

namespace ucmd {

struct TierOptions {
  int table_descriptor;
  uint32_t pages;
  uint32_t page_bytes;
  std::string policy;
  std::optional<uint64_t> history_bytes{};  // The policy's cap. By default 1% of the tier.
  // The pages of each drive, for a tier that has drives. `pages` then only bounds its entries.
  std::vector<uint32_t> volumes{};
};

// With less than 2 MiB, a small tier would forget a block before it came back.
inline uint64_t default_history_bytes(uint64_t capacity_bytes) {
  return std::max<uint64_t>(capacity_bytes / 100, 2 << 20);
}

struct TierStats {
  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;     // Pages that are not free.
  uint64_t payload_bytes = 0;  // What published entries hold, without padding.
  uint64_t held_bytes = 0;     // Pages that clients have reserved or pinned.
  uint64_t blocks = 0;
  uint64_t evicted_blocks = 0;
  uint64_t loaded_blocks = 0;
  uint64_t history_bytes = 0;  // What the policy spends on blocks that are not resident.
  uint64_t history_limit_bytes = 0;
};

// One pool of pages, in DRAM, on a GPU or on drives, with its index and its eviction policy.
//
// A *claim* keeps a block from eviction, and may be taken away. A *pin* keeps an entry's pages
// from reuse, even past eviction, and only its owner gives it up.
//
// An entry is created unlisted, and pinned at once. It is published, then pinned and
// unpinned by readers, until its block is evicted. Its pages are freed once it is unlisted and
// not pinned.
class Tier {
 public:
  explicit Tier(const TierOptions& options);
  Tier(const Tier&) = delete;

  // Told of each published entry as it is withdrawn.
  std::function<void(const Block&, const Entry&)> on_withdraw;
  // Told of each block that is about to be evicted to make room.
  std::function<void(BlockId)> on_victim;
  // Tried in turn when the policy has no victim. The first returns whether it evicted something all
  // the same, and the second whether it ended some claims.
  std::function<bool()> spill;
  std::function<bool()> give_way;

  BlockIndex& index() { return index_; }
  const BlockIndex& index() const { return index_; }
  EntryTable& entries() { return entries_; }
  const EntryTable& entries() const { return entries_; }
  Policy& policy() { return *policy_; }
  uint32_t page_bytes() const { return page_bytes_; }
  uint32_t pages_for(uint64_t bytes) const { return divide_up(bytes, page_bytes_); }
  uint64_t padded(uint64_t bytes) const { return round_up(bytes, page_bytes_); }
  uint64_t capacity_bytes() const { return limits_.capacity_bytes; }
  uint64_t free_bytes() const { return uint64_t{volumes_[0].free_pages()} * page_bytes_; }
  uint64_t listed_bytes() const { return listed_bytes_; }  // The pages of published entries.
  bool may_decline() const { return may_decline_; }
  void set_may_decline(bool may_decline) { may_decline_ = may_decline; }
  // Both may leave pages stranded. See Relocation.
  void resize(uint32_t pages);
  void resize(const TierOptions& options);
  PageAllocator& pages(size_t volume = 0) { return volumes_[volume]; }
  // No page from this one on has been written to since the memory was allocated.
  uint32_t pages_ever_used() const { return pages_ever_used_; }
  void count_all_pages_as_used() { pages_ever_used_ = volumes_[0].total_pages(); }
  // Call when the pages past the end have been given up.
  void forget_lost_pages() {
    pages_ever_used_ = std::min(pages_ever_used_, volumes_[0].total_pages());
  }
  TierStats stats() const;
  // The blocks that it has count towards them as they are used, or once they are charged.
  void set_quotas(std::span<const double> shares, Quotas::QuotaOf quota_of);
  Quotas* quotas() { return quotas_; }

  void claim(BlockId block) { ++index_[block].claims; }
  // Claims a block, adding it to the index and, unless `parent` is null, to the tree.
  BlockId claim(GroupId group, const Hash& hash, const Hash* parent);
  BlockId claim(GroupId group, const EntryKey& key) {
    return claim(group, key.block, key.parent == Hash{} ? nullptr : &key.parent);
  }
  void unclaim(BlockId block) {
    if (--index_[block].claims == 0 && index_[block].children == 0) settle(block);
  }

  // The published entry of a namespace's shard, or kNone.
  EntryId entry_of(BlockId block, const Hash& space, uint16_t shard) const;
  // How many shards of a namespace it has.
  uint32_t shards_of(BlockId block, const Hash& space) const;
  bool is_whole(BlockId block) const { return block != kNone && index_[block].whole; }
  // Whether a shard can be loaded: from its own entry, or from another namespace's.
  bool serves(BlockId block, const Hash& space, uint16_t shard) const {
    return is_whole(block) || entry_of(block, space, shard) != kNone;
  }
  // The key of some entry of a resident block. Those of a whole block are all of one namespace.
  const EntryKey& key_of(BlockId block) const { return entries_[index_[block].first_entry].key; }
  // Whether this entry, or a further shard of its block, may be kept no longer.
  bool has_refused(EntryId entry, const Retention& retention) const;
  // Evicts a block, or ends claims so that one can go. Returns false if neither is possible.
  bool evict_one();
  // Evicts until that many pages are free. Returns false if nothing more can go.
  bool make_room(uint64_t pages);
  // Creates an entry in free pages, or returns kNone if there are too few.
  EntryId create(const EntryKey& key, const Stamp& stamp, uint8_t volume = 0);
  // Creates an entry in these very pages, or returns kNone if it cannot have them. They are fewer
  // than its size if it is compressed.
  EntryId create_at(const EntryKey& key, const Stamp& stamp, uint8_t volume,
                    std::span<const Extent> extents);
  // Returns false, and changes nothing, if the block already serves that shard. The first namespace
  // to have its `shards_needed` makes the block whole, and what others have of it is withdrawn.
  // With 0 it never is, so each namespace keeps its own copy.
  bool publish(BlockId block, EntryId entry, uint32_t shards_needed);
  // Publishes a copy in the place of a block's entry.
  void replace(BlockId block, EntryId old, EntryId copy);
  void pin(EntryId entry, Owners owner);
  void unpin(EntryId entry);
  void destroy_if_unused(EntryId entry);
  template <typename Visit>
  void for_each_entry(BlockId block, Visit visit) const {
    for (EntryId id = index_[block].first_entry; id != kNone; id = entries_[id].next) visit(id);
  }
  template <typename Test>
  bool any_entry(BlockId block, Test test) const {
    bool any = false;
    for_each_entry(block, [&](EntryId id) { any = any || test(entries_[id]); });
    return any;
  }
  // Withdraws every shard of a block, claimed or not.
  void evict(BlockId block);
  // Moves the blocks of `count` groups to others. One that is there already is evicted instead.
  void regroup(GroupId from, GroupId to, size_t count);
  void count_load() { ++stats_.loaded_blocks; }

 private:
  EntryId record(const EntryKey& key, const Stamp& stamp, uint8_t volume, bool acceptable = true);
  void withdraw(const Block& block, EntryId entry);
  void keep_only(BlockId block, const Hash& space);
  void settle(BlockId block);

  TierOptions options_;
  uint32_t page_bytes_;
  bool may_decline_ = false;
  PolicyLimits limits_;
  BlockIndex index_;
  std::vector<PageAllocator> volumes_;
  EntryTable entries_;
  std::unique_ptr<Policy> policy_;
  Quotas* quotas_ = nullptr;  // The policy, if there are any.
  TierStats stats_;
  uint64_t listed_bytes_ = 0;
  uint32_t pages_ever_used_ = 0;
  std::vector<Extent> extents_;  // Scratch.
};

}  // namespace ucmd
