#pragma once

#include "tiering/drives.h"
#include "tiering/store_index.h"

namespace ucmd {

// Where blocks are below DRAM. The parts of the tiering core all work on this.
struct Locations {
  Tier& dram;
  Namespaces& namespaces;
  Backends backends;
  std::unique_ptr<Drives> drives{};  // Null if there have never been any.
  StoreIndex stores{};
  std::vector<Namespace*> shared{};  // See remember_shared. The latest is last.

  // Whether a namespace's blocks may go below DRAM, and come back, at the moment.
  bool may_move(const Namespace& space) const {
    return !space.is_private && !namespaces.is_purging(space);
  }
  // The backend that a block would be read from: a drive, or else the first store that has it.
  BackendId locate(const Namespace& space, size_t group, const Hash& key) const;
  // The namespace of the family whose entries that backend has, or null if it is forgotten.
  const Namespace* stored_by(const Namespace& space, size_t group, const Hash& key,
                             BackendId backend) const;
  // Keeps the latest namespaces that have records in stores open, so that a purge knows them.
  void remember_shared(Namespace& space);
  void forget_shared(const Hash& digest);
  // Pins a move's entries and claims its blocks, and describes it to the worker.
  void add_move(RunningJob& running, Job& job, const Move& move);
  void end_move(const Move& move);
};

// The keys of a block's entries, one for each shard that has its group.
template <typename Visit>
void for_each_shard(const Namespace& space, size_t group, const Hash& key, const Hash& parent,
                    Visit visit) {
  const auto& shard_bytes = space.spec.groups[group].shard_bytes;
  for (uint16_t shard = 0; shard < shard_bytes.size(); ++shard) {
    if (shard_bytes[shard] == 0) continue;
    visit(EntryKey{space.spec.digest, key, parent, static_cast<uint16_t>(group), shard,
                   shard_bytes[shard]});
  }
}

inline Hash parent_of(const BlockIndex& index, BlockId block) {
  return index[block].parent == kNone ? Hash{} : index[index[block].parent].hash;
}

}  // namespace ucmd
