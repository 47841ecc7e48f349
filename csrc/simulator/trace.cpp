#include "simulator/trace.h"

#include <stdexcept>

namespace ucmd {

void Trace::add(Request request, std::span<const uint64_t> hash_ids) {
  if (request.decoded_blocks > hash_ids.size()) {
    throw std::invalid_argument("decoded_blocks is more than there are hash_ids");
  }
  request.first = blocks_.size();
  request.count = hash_ids.size();
  for (const uint64_t hash_id : hash_ids) {
    const auto [numbered, is_new] = numbers_.try_emplace(hash_id, numbers_.size());
    if (is_new) unique_bytes_ += request.block_bytes;
    blocks_.push_back(numbered->second);
  }
  requested_blocks_ += request.prompt_blocks();
  requests_.push_back(std::move(request));
}

}  // namespace ucmd
