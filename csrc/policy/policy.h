#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/block_index.h"
#include "common/waiting.h"

namespace ucmd {

// Consecutive blocks of one group of a prompt, head first.
struct Stretch {
  GroupId group;
  bool linked;  // False for a windowed group.
  std::span<const Hash> keys;
  std::span<const BlockId> blocks;  // One per key. They may be kNone, or not resident.
  uint64_t block_bytes;             // Of one block, over all shards.
  uint64_t position_bytes;          // Of one block of every group, which is what a hit takes.
  uint32_t keys_before = 0;         // A transfer comes in several stretches.
  uint32_t keys_after = 0;
  Time now;
};

// What a store says of itself.
struct StoreHints {
  std::string_view task;
  uint32_t decoded_keys;  // How many of the transfer's last keys are decode output.
  bool continues;         // A lookup or a store of the same request came before.
};

// What a request says of itself, some of it only when it ends.
struct Label {
  std::string_view task;
  uint32_t reply_tokens;  // 0 if unknown.
};

struct PolicyLimits {
  uint64_t capacity_bytes;
  uint64_t history_bytes;
};

// Chooses which block a tier evicts next. It may choose only an evictable block, that is, an
// unclaimed leaf, so under every policy a prefix loses its tail before its head.
//
// A request reaches a policy as one `requested`, however often it is looked up and loaded, and then
// an `offered` for each grant of its stores. Either may come without the other, and requests
// interleave. A tier that is being refilled needs only `added`, and does best to add a parent
// before its children.
class Policy {
 public:
  virtual ~Policy() = default;

  // A new request wants these blocks. Those that are resident are its hits.
  virtual void requested(const Stretch&) {}
  // How many leading blocks of a requested prompt are worth what they would displace. `free_bytes`
  // are unused, and `owed_bytes` can be had whatever they hold. Only a tier that may decline asks.
  virtual size_t admits(const Stretch& stretch, uint64_t /*free_bytes*/, uint64_t /*owed_bytes*/) {
    return stretch.keys.size();
  }
  // The label of the latest request whose prompt or reply ends with this key.
  virtual void labelled(GroupId, const Hash& /*key*/, const Label&) {}
  // A store has claimed these blocks, and is about to make room for those that it must write.
  virtual void offered(const Stretch&, const StoreHints&) {}
  // Any lookup, load or store used these blocks, given head first. Some may not be resident.
  virtual void used(std::span<const BlockId>) {}

  // The block is likely to be added or removed soon. It is only a hint for the processor's cache.
  virtual void prefetch(BlockId) const {}
  // The block became resident, with one shard of this size.
  virtual void added(BlockId block, uint64_t bytes) = 0;
  // A resident block gained a further shard.
  virtual void grew(BlockId /*block*/, uint64_t /*bytes*/) {}
  // The block is resident no longer.
  virtual void removed(BlockId block) = 0;
  // The block lost its last claim or child. Gaining one is not announced.
  virtual void became_evictable(BlockId block) = 0;
  // The block to evict now, or kNone if none is evictable.
  virtual BlockId victim() = 0;

  // The tier has another size. Its blocks stay until they are evicted.
  virtual void resized(const PolicyLimits&) {}
  // The memory that it spends on blocks that are not resident.
  virtual uint64_t history_bytes() const { return 0; }
};

std::vector<std::string> policy_names();
std::unique_ptr<Policy> make_policy(std::string_view name, const BlockIndex& index,
                                    const PolicyLimits& limits);

}  // namespace ucmd
