#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "cache/block_index.h"
#include "common/waiting.h"

namespace ucmd {

// Recorded requests, with their blocks numbered from 0 in order of appearance.
class Trace {
 public:
  struct Request {
    Duration time;
    std::string task;
    uint32_t block_bytes;      // 0 if the trace does not say.
    uint32_t decoded_blocks;   // The last blocks, which are stored but were not looked up.
    uint32_t reply_tokens;     // 0 if the trace does not say.
    uint32_t engine_blocks;    // The head that the engine had in its own cache.
    uint32_t computed_blocks;  // The prompt's last, which an engine computes even on a hit.
    size_t first = 0;          // In `blocks()`.
    size_t count = 0;

    size_t prompt_blocks() const { return count - decoded_blocks; }
    size_t loadable_blocks() const { return prompt_blocks() - computed_blocks; }
  };

  void add(Request request, std::span<const uint64_t> hash_ids);
  void set_engine_blocks(size_t request, uint32_t blocks) {
    requests_[request].engine_blocks = blocks;
  }
  // Keeps the order of those that came together.
  void sort_by_time();

  const std::vector<Request>& requests() const { return requests_; }
  const std::vector<BlockId>& blocks() const { return blocks_; }
  std::span<const BlockId> blocks_of(const Request& request) const {
    return std::span(blocks_).subspan(request.first, request.count);
  }
  size_t unique_blocks() const { return numbers_.size(); }
  const std::map<uint32_t, uint64_t>& unique_blocks_by_size() const { return unique_by_size_; }
  uint64_t requested_blocks() const { return requested_blocks_; }

 private:
  std::vector<Request> requests_;
  std::vector<BlockId> blocks_;
  std::unordered_map<uint64_t, BlockId> numbers_;
  std::map<uint32_t, uint64_t> unique_by_size_;
  uint64_t requested_blocks_ = 0;
};

}  // namespace ucmd
