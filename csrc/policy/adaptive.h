#pragma once

#include "policy/ghosts.h"
#include "policy/request_traits.h"

namespace ucmd {

// Learns when each kind of block comes back, and evicts the leaf with the fewest expected hits per
// byte and unit of residence. Its clock counts requests, so the pace of traffic does not matter.
//
// This class follows blocks in and out of their runs. request_traits.h gives a request its traits,
// runs.h ages and ranks the runs, and reuse_model.h makes the forecast.
class Adaptive final : public Policy {
 public:
  Adaptive(const BlockIndex& index, const PolicyLimits& limits);

  void requested(const Stretch& stretch) override;
  void offered(const Stretch& stretch, const StoreHints& hints) override;
  size_t admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) override;
  void labelled(GroupId group, const Hash& key, const Label& label) override;
  void prefetch(BlockId block) const override { ghosts_.prefetch(Ghosts::name_of(index_[block])); }
  void added(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override;
  void became_evictable(BlockId block) override;
  BlockId victim() override;
  void resized(const PolicyLimits& limits) override;
  uint64_t history_bytes() const override { return ghosts_.bytes() + runs_.history_bytes(); }

 private:
  bool resident(BlockId block) const { return block != kNone && index_[block].resident(); }
  RunId run_of_ghost(std::optional<uint32_t> ticket) const;
  RunId run_of(BlockId block) const;
  void prepare(const Stretch& stretch);
  void leave_old_runs(const Stretch& stretch);
  void join_new_runs(const Stretch& stretch);
  RunId run_for_unrequested(const Stretch& stretch, const StoreHints& hints, size_t position,
                            RunId before);
  uint64_t room_for(RunId run);
  void drop_leaf(BlockId block);
  void trim();

  const BlockIndex& index_;
  uint64_t capacity_bytes_;
  Runs runs_;
  Ghosts ghosts_;  // The ticket of each block's run.
  HugeVector<RunId> resident_runs_;
  Links leaves_;
  uint64_t requests_since_full_ = 0;

  std::vector<uint64_t> names_;  // Scratch, like the rest.
  std::vector<RunSlice> segments_;
  std::vector<Part> parts_;
};

}  // namespace ucmd
