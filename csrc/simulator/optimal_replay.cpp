#include "simulator/optimal_replay.h"

#include "tiering/drives.h"

namespace ucmd {

OptimalReplay::OptimalReplay(const Trace& trace, const ReplayOptions& options)
    : Replay(trace),
      free_pages_(std::max<uint64_t>(options.pages,
                                     options.drive_pages * kDrivePageBytes / options.page_bytes)),
      next_use_(trace.blocks().size()),
      pages_(trace.unique_blocks()) {
  // Windows and states are left out, so it is a bound that a model with those cannot reach.
  for (const auto& [block_bytes, blocks] : trace.unique_blocks_by_size()) {
    uint64_t pages = 0;
    for (const GroupSpec& group : options.groups_of(block_bytes)) {
      if (group.window == 0) pages += divide_up(group.shard_bytes[0], options.page_bytes);
    }
    pages_by_size_[block_bytes] = pages;
  }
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
  const uint32_t pages = pages_by_size_[request.block_bytes];
  size_t hits = request.engine_blocks;
  while (hits < request.prompt_blocks() && resident_.contains(blocks[hits])) ++hits;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!resident_.contains(blocks[i])) {
      pages_[blocks[i]] = pages;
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
