#include "simulator/trace.h"

#include <algorithm>
#include <stdexcept>

namespace ucmd {

void Trace::add(Request request, std::span<const uint64_t> hash_ids) {
  if (request.decoded_blocks > hash_ids.size()) {
    throw std::invalid_argument("decoded_blocks is more than there are hash_ids");
  }
  uint64_t& unique = unique_by_size_[request.block_bytes];
  request.first = blocks_.size();
  request.count = hash_ids.size();
  request.engine_blocks = std::min<size_t>(request.engine_blocks, request.prompt_blocks());
  request.computed_blocks = std::min<size_t>(request.computed_blocks, request.prompt_blocks());
  for (const uint64_t hash_id : hash_ids) {
    const auto [numbered, is_new] = numbers_.try_emplace(hash_id, numbers_.size());
    unique += is_new;
    blocks_.push_back(numbered->second);
  }
  requested_blocks_ += request.prompt_blocks();
  requests_.push_back(std::move(request));
}

void Trace::sort_by_time() {
  std::ranges::stable_sort(requests_, {}, &Request::time);
  std::vector<BlockId> sorted;
  for (Request& request : requests_) {
    const auto blocks = blocks_of(request);
    request.first = sorted.size();
    sorted.insert(sorted.end(), blocks.begin(), blocks.end());
  }
  blocks_ = std::move(sorted);
}

}  // namespace ucmd
