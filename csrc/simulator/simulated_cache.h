#pragma once

#include "cache/cache.h"
#include "simulator/replay.h"

namespace ucmd {

// Plays an engine and the drives' workers to the daemon's own cache. No byte is copied, so there is
// no arena, and a drive keeps up with any traffic.
class SimulatedCache {
 public:
  SimulatedCache(const Trace& trace, const ReplayOptions& options);

  // Looks up a request's blocks from `start` on, and stores them. Returns where its hit ends.
  size_t serve(const Trace::Request& request, size_t start);
  uint64_t history_bytes() const { return dram_.stats().history_bytes; }

 private:
  const std::vector<GroupSpec>& open(uint32_t block_bytes);
  std::vector<bool> kept_windows(const Trace::Request& request, const Reply& found, size_t hit,
                                 size_t window) const;
  void transfer(Op op, uint16_t group, size_t begin, size_t end, const Trace::Request& request);
  bool run_jobs();

  const Trace& trace_;
  ReplayOptions options_;
  Descriptor table_, drive_table_;
  Cache cache_;
  const Tier& dram_;
  Attachment& client_;
  std::map<uint32_t, uint32_t> spaces_;  // By block size.
  uint32_t space_ = 0;                   // These three are of the current request.
  Time now_;
  std::vector<Hash> keys_;
  uint64_t served_ = 0;
  std::vector<Placement> placements_;
};

}  // namespace ucmd
