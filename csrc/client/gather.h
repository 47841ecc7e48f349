#pragma once

#include <bitset>
#include <memory>
#include <vector>

#include "client/addressing.h"
#include "ipc/protocol.h"

namespace ucmd {

// How one shard's packed block is made from the entries that a namespace of its family has stored.
struct Gather {
  struct Piece {
    uint32_t entry;  // Among `entry_bytes`.
    uint32_t entry_offset;
    uint32_t offset;  // In the packed block.
    uint32_t bytes;
  };

  Hash source{};
  std::bitset<kMaxShards> shards{};   // Those that it reads, or none for the shard's own entry.
  std::vector<uint32_t> entry_bytes;  // Of each, in order.
  std::vector<Piece> pieces;          // By offset. Only padding is left out.

  static std::shared_ptr<const Gather> of_own_entry(uint32_t bytes);
  // Null if the slices of the two do not fit together.
  static std::shared_ptr<const Gather> between(const NamespaceSpec& source,
                                               const NamespaceSpec& own, uint16_t group,
                                               uint16_t shard);
};

// Where the blocks of one grant are in the arena.
class GrantedBlocks {
 public:
  void reset(std::shared_ptr<const Gather> gather);
  // Takes the grant's extents in order.
  void add(uint32_t block_id, Address address, uint64_t bytes);
  // Appends the copies that fill the bytes from `begin` to `end` of each block.
  void append_segments(uint32_t begin, uint32_t end, std::vector<Segment>& segments) const;

 private:
  std::shared_ptr<const Gather> gather_;
  std::vector<Segment> extents_;      // Their offsets are within an entry.
  std::vector<uint32_t> entry_ends_;  // Among the extents, after a 0.
};

}  // namespace ucmd
