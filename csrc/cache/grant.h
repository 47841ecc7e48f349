#pragma once

#include <vector>

#include "cache/namespaces.h"
#include "cache/tier.h"
#include "common/waiting.h"

namespace ucmd {

// Groups have the same keys, so one stands for all: the first of full attention, if there is one.
size_t leading_group(const Namespace& space);

// Whether a block's position takes several entries, of groups or of shards.
inline bool has_parts(const NamespaceSpec& spec) {
  return spec.groups.size() > 1 || spec.groups[0].shard_bytes.size() > 1;
}

// The keys of one request, in one group and shard of a namespace.
struct Chain {
  const Namespace& space;
  uint16_t group;
  uint16_t shard;
  std::span<const Hash> keys;
  const Hash* parent;  // The key before keys[0], or null.
  const Request& request;
  Time now;
  bool continues = false;  // A lookup or a store of the same request came before.

  GroupId group_id() const { return space.first_group + group; }
  uint32_t block_bytes() const { return space.spec.groups[group].shard_bytes[shard]; }
  bool is_served(const Tier& tier, BlockId block) const {
    return tier.serves(block, space.spec.digest, shard);
  }
  // A windowed group has no parent links: a window is useful without the blocks before it.
  bool linked() const { return space.spec.groups[group].window == 0; }
  // Every shard transfers the same keys, so one of them speaks for the request.
  bool in_first_shard() const;
  // The leading keys as a policy sees them, given their blocks in its tier.
  Stretch stretch(const Tier& tier, std::span<const BlockId> blocks) const;
  StoreHints hints() const;
  // How many blocks of prefill a load of the leading `count` saves. One group and shard count them.
  uint32_t saved_by(uint32_t count) const;
};

// What one grant has in one tier: a claim on each of a chain's leading blocks, and a pin on each
// entry whose pages the client was told.
struct Lease {
  struct Pin {
    uint32_t position;
    EntryId entry;
    bool writing;
  };

  Tier* tier;
  Place place;
  Owners owner = 0;
  std::vector<BlockId> claims{};  // By position. Empty once the grant has gone stale.
  std::vector<Pin> pins{};
  uint64_t pinned_bytes = 0;

  // Claims the block at the next position, adding it to the index and the tree if need be.
  BlockId claim_next(const Chain& chain, BlockId found);
  void pin_for_reading(uint32_t position, EntryId entry);
  // Reserves pages for the blocks at these positions, in order, and returns how many got them.
  size_t reserve(const Chain& chain, std::span<const uint32_t> positions);
  // Gives up all from this position on.
  void truncate(uint32_t position);
  void drop_claims() { drop_claims_from(0); }

 private:
  void drop_claims_from(size_t position);
};

// What one grant of a store may do, and how it stands to its request.
struct Admission {
  uint32_t request = kNone;  // A slot of the RequestTable.
  bool continues = false;
  size_t keys = SIZE_MAX;        // How many of the leading keys it may store.
  std::optional<Hash> parent{};  // What must still be there when it is committed.
};

// Permission to copy one batch of blocks. It ends when its client commits it, releases it or
// detaches. A grant that outlives its deadline goes *stale*: it keeps its pins, since the client
// may yet copy, but it loses its claims and with them the right to publish.
struct Grant {
  bool storing = false;
  bool durable = false;  // Its store waits for the drives rather than have its writes dropped.
  bool essential = false;
  uint64_t salt = 0;
  uint32_t count = 0;
  uint32_t block_bytes = 0;
  Namespace* space = nullptr;
  uint16_t group = 0;
  uint16_t shard = 0;
  Admission admission{};
  uint32_t saved_blocks = 0;  // How much of a prompt a load of it stands for. See saved_by.
  Time began;
  Time deadline;
  std::vector<Lease> leases{};  // DRAM's comes first.

  bool stale() const { return deadline == Time::max(); }
  void go_stale();
  void truncate(uint32_t position);
  // Lists where each block is, cutting the grant short if that would not fit in a reply.
  void describe(std::vector<Placement>& placements);
};

}  // namespace ucmd
