#pragma once

#include <cstdint>
#include <span>

#include "common/hash.h"
#include "common/huge_vector.h"

namespace ucmd {

using BlockId = uint32_t;
using EntryId = uint32_t;
using GroupId = uint32_t;  // One group of layers of one family of namespaces.
constexpr uint32_t kNone = UINT32_MAX;

// One block hash of one group, with an entry for each shard that has been stored.
//
// A block is *resident* while it has an entry. Without one it stays in the index, as a miss, only
// while something refers to it: a claim or a child. Its id is reused afterwards.
struct Block {
  Hash hash;
  GroupId group = kNone;
  BlockId parent = kNone;
  uint32_t children = 0;
  uint32_t claims = 0;  // Holds and transfers that keep it from eviction.
  EntryId first_entry = kNone;
  uint16_t shards = 0;  // How many entries it has.
  bool whole = false;   // Its entries are all the shards of one namespace, so it is a hit.

  bool resident() const { return shards > 0; }
  bool evictable() const { return resident() && claims == 0 && children == 0; }
  bool unused() const { return !resident() && claims == 0 && children == 0; }
};

// A flat map from (group, hash) to blocks, whose parent links make it a prefix tree.
//
// Its table doubles a little at a time. Each addition moves the keys of a few more homes from the
// old table to the new, so a key's home in the old table says which of the two has it.
class BlockIndex {
 public:
  BlockIndex();

  // References last until the next `find_or_add`.
  Block& operator[](BlockId id) { return blocks_[id]; }
  const Block& operator[](BlockId id) const { return blocks_[id]; }
  size_t size() const { return size_; }
  // Every id is below this.
  size_t id_limit() const { return blocks_.size(); }

  BlockId find(GroupId group, const Hash& hash) const;
  // Like `find` for each hash, but overlaps the cache misses.
  void find_many(GroupId group, std::span<const Hash> hashes, std::span<BlockId> found) const;
  // Fetches what `erase` will read.
  void prefetch(BlockId id) const;
  BlockId find_or_add(GroupId group, const Hash& hash);
  // Removes an unused block and returns its parent, which has lost a child.
  BlockId erase(BlockId id);
  // Moves a block to a group that lacks its hash. It keeps its id and all else.
  void regroup(BlockId id, GroupId group);
  // Links are hints: the first parent stays, and a link that would close a cycle is ignored.
  void link(BlockId child, BlockId parent);

 private:
  // Zeros are an empty slot, so a new table need not be filled.
  struct Slot {
    uint32_t tag = 0;
    uint32_t inverted_id = 0;

    bool used() const { return inverted_id != 0; }
    BlockId id() const { return ~inverted_id; }
  };
  using Table = HugeVector<Slot>;  // Linear probing. It starts to double when it is half full.

  static uint32_t tag_of(GroupId group, const Hash& hash) {
    return static_cast<uint32_t>(scramble(hash, group));
  }
  bool is_in_old_table(uint32_t tag) const {
    return !old_slots_.empty() && (tag & (old_slots_.size() - 1)) >= moved_homes_;
  }
  Table& table_of(uint32_t tag) { return is_in_old_table(tag) ? old_slots_ : slots_; }
  template <bool kGrowing>
  void find_all(GroupId group, std::span<const Hash> hashes, std::span<BlockId> found) const;
  void remove_slot(BlockId id);
  void start_doubling();
  void move_some_slots();
  BlockId root_of(BlockId block);
  static void place(Table& table, Slot slot);

  HugeVector<Block> blocks_;
  Table slots_;
  Table old_slots_;  // Empty unless the table is doubling.
  size_t moved_homes_ = 0;
  size_t additions_before_moving_ = 0;
  BlockId first_free_ = kNone;
  size_t size_ = 0;
  BlockId shortcut_from_ = kNone;  // A block, and one of its ancestors.
  BlockId shortcut_to_ = kNone;
};

}  // namespace ucmd
