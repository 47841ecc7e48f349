#include "simulator/replay.h"

#include "simulator/optimal_replay.h"
#include "simulator/simulated_cache.h"

namespace ucmd {
namespace {

class CacheReplay final : public Replay {
 public:
  CacheReplay(const Trace& trace, const ReplayOptions& options)
      : Replay(trace), cache_(trace, options) {}

  uint64_t history_bytes() const override { return cache_.history_bytes(); }

 private:
  size_t serve(const Trace::Request& request) override {
    return cache_.serve(request, request.engine_blocks);
  }

  SimulatedCache cache_;
};

}  // namespace

std::vector<GroupSpec> ReplayOptions::groups_of(uint32_t block_bytes) const {
  if (const auto shape = shapes.find(block_bytes); shape != shapes.end()) return shape->second;
  return {{0, {block_bytes > 0 ? block_bytes : page_bytes}}};
}

size_t Replay::advance(size_t requests) {
  requests = std::min(requests, trace_.requests().size() - next_);
  for (const auto& request : std::span(trace_.requests()).subspan(next_, requests)) {
    const size_t start = request.engine_blocks, end = std::max(start, request.loadable_blocks());
    counts_.engine_blocks += start;
    counts_.requested_blocks += end - start;
    counts_.hit_blocks += std::clamp(serve(request), start, end) - start;
  }
  next_ += requests;
  return requests;
}

std::unique_ptr<Replay> make_replay(const Trace& trace, const ReplayOptions& options) {
  if (options.policy == "opt") return std::make_unique<OptimalReplay>(trace, options);
  return std::make_unique<CacheReplay>(trace, options);
}

void model_engines(Trace& trace, size_t engines, const ReplayOptions& options) {
  for (size_t engine = 0; engine < engines; ++engine) {
    std::optional<SimulatedCache> cache;
    if (options.pages > 0) cache.emplace(trace, options);
    for (size_t at = engine; at < trace.requests().size(); at += engines) {
      trace.set_engine_blocks(at, cache ? cache->serve(trace.requests()[at], 0) : 0);
    }
  }
}

}  // namespace ucmd
