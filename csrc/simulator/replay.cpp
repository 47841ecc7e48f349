#include "simulator/replay.h"

#include "simulator/cache_replay.h"
#include "simulator/optimal_replay.h"

namespace ucmd {

size_t Replay::advance(size_t requests) {
  requests = std::min(requests, trace_.requests().size() - next_);
  for (const auto& request : std::span(trace_.requests()).subspan(next_, requests)) {
    hit_blocks_ += serve(request);
  }
  next_ += requests;
  return requests;
}

std::unique_ptr<Replay> make_replay(const Trace& trace, const ReplayOptions& options) {
  if (options.policy == "opt") return std::make_unique<OptimalReplay>(trace, options);
  return std::make_unique<CacheReplay>(trace, options);
}

}  // namespace ucmd
