#include "simulator/optimal_replay.h"

namespace ucmd {

OptimalReplay::OptimalReplay(const Trace& trace, const ReplayOptions& options)
    : Replay(trace),
      page_bytes_(options.page_bytes),
      free_pages_(options.pages),
      next_use_(trace.blocks().size()),
      pages_(trace.unique_blocks()) {
  std::vector<uint64_t> upcoming(trace.unique_blocks(), UINT64_MAX);
  for (auto request = trace.requests().rbegin(); request != trace.requests().rend(); ++request) {
    for (size_t i = request->count; i-- > 0;) {
      const size_t place = request->first + i;
      // Decode output is stored whether or not it was cached, so keeping it until then is no use.
      next_use_[place] = std::exchange(upcoming[trace.blocks()[place]],
                                       i < request->prompt_blocks() ? place : UINT64_MAX);
    }
  }
}

size_t OptimalReplay::serve(const Trace::Request& request) {
  const auto blocks = trace_.blocks_of(request);
  size_t hits = 0;
  while (hits < request.prompt_blocks() && resident_.contains(blocks[hits])) ++hits;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!resident_.contains(blocks[i])) {
      pages_[blocks[i]] = std::max<uint64_t>(divide_up(request.block_bytes, page_bytes_), 1);
      free_pages_ -= pages_[blocks[i]];
    }
    resident_.set(0, blocks[i], UINT64_MAX - next_use_[request.first + i]);
  }
  while (free_pages_ < 0) {
    const BlockId victim = resident_.top(0);
    resident_.erase(0, victim);
    free_pages_ += pages_[victim];
  }
  return hits;
}

}  // namespace ucmd
