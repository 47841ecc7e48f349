#pragma once

#include "policy/heaps.h"
#include "simulator/replay.h"

namespace ucmd {

// Belady's rule: evicts the block whose next request is furthest away, deepest first. It needs the
// future, so no daemon can run it. With blocks of one size, no policy has more hits.
class OptimalReplay final : public Replay {
 public:
  OptimalReplay(const Trace& trace, const ReplayOptions& options);

 private:
  size_t serve(const Trace::Request& request) override;

  std::map<uint32_t, uint32_t> pages_by_size_;
  int64_t free_pages_;
  std::vector<uint64_t> next_use_;  // For each of the trace's blocks, its next place among them.
  std::vector<uint32_t> pages_;     // By block number.
  Heaps resident_{1};
};

}  // namespace ucmd
