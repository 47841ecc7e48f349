#pragma once

#include <memory>
#include <unordered_map>

#include "cache/block_index.h"
#include "ipc/protocol.h"

namespace ucmd {

struct Namespace {
  NamespaceSpec spec;
  GroupId first_group;                  // Its groups have consecutive ids.
  std::vector<uint32_t> shards_needed;  // Per group: a block is a hit with this many entries.
  std::vector<uint64_t> group_bytes{};  // Per group: one block, over all shards.
  uint64_t position_bytes = 0;          // Their sum.
  uint64_t attachments = 0;
  uint64_t entries = 0;
  uint64_t payload_bytes = 0;
  uint64_t hit_blocks = 0;
};

// The namespaces that a client has open or that have entries. The others are forgotten.
class Namespaces {
 public:
  Namespace& open(NamespaceSpec spec);
  void close(Namespace& space);
  void entry_added(const Hash& digest, uint32_t bytes);
  void entry_removed(const Hash& digest, uint32_t bytes);
  std::vector<Namespace> list() const;

 private:
  void forget_if_unused(const Namespace& space);

  std::unordered_map<Hash, Namespace, HashHasher> by_digest_;
  GroupId next_group_ = 0;
};

}  // namespace ucmd
