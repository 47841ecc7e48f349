#pragma once

#include <deque>

#include "policy/ghosts.h"
#include "policy/leaf_queues.h"
#include "policy/policy.h"

namespace ucmd {

// Adaptive Replacement Cache (Megiddo and Modha, FAST 2003), in bytes and on leaves.
//
// Blocks that were requested once and blocks that were requested again form two LRU sides, each
// followed by the ghosts of what it evicted. A request for a ghost moves the target size of the
// sides in its favour. A block that is requested but not yet stored waits among the ghosts.
class Arc final : public Policy {
 public:
  Arc(const BlockIndex& index, const PolicyLimits& limits);

  void requested(const Stretch& stretch) override;
  void offered(const Stretch& stretch, const StoreHints& hints) override;
  size_t admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) override;
  void added(BlockId block, uint64_t bytes) override;
  void grew(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override;
  void became_evictable(BlockId block) override { queues_.became_evictable(block); }
  BlockId victim() override;
  void resized(const PolicyLimits& limits) override;
  uint64_t history_bytes() const override;

 private:
  enum SideId : uint32_t { kOnce, kAgain };
  struct Side {
    double resident_bytes = 0;
    double awaited_bytes = 0;  // What the latest request has yet to store. They are ghosts too.
    double ghost_bytes = 0;
    std::deque<float> ghost_sizes;  // Oldest first; 0 for one that has left.
    uint32_t first_serial = 0;      // That of the oldest.

    double bytes() const { return resident_bytes + awaited_bytes; }
    double evicted_bytes() const { return std::max(ghost_bytes - awaited_bytes, 0.0); }
    void forget_oldest();
  };

  void add_ghost(uint64_t name, SideId side, float bytes);
  std::optional<SideId> take_ghost(uint64_t name);
  void trim_ghosts();
  SideId side_to_shrink() const;

  const BlockIndex& index_;
  double capacity_bytes_;
  double once_target_bytes_ = 0;
  std::array<Side, 2> sides_;
  LeafQueues queues_;
  HugeVector<float> sizes_;
  Ghosts ghosts_;  // A serial number and a side.
  uint64_t clock_ = 0;
};

}  // namespace ucmd
