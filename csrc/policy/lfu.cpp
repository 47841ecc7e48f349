#include "policy/lfu.h"

#include <bit>

namespace ucmd {
namespace {

constexpr uint64_t kGhostsPerBlock = 16;

}  // namespace

void Lfu::requested(const Stretch& stretch) {
  for (size_t i = stretch.blocks.size(); i-- > 0;) {
    const BlockId block = stretch.blocks[i];
    if (block == kNone || !index_[block].resident()) continue;
    usage_[block].requests += usage_[block].requests < UINT32_MAX - 1;
    rank(block);
  }
}

void Lfu::added(BlockId block, uint64_t bytes) {
  if (block >= usage_.size()) usage_.resize(index_.id_limit());
  counts_.reserve(kGhostsPerBlock * (limits_.capacity_bytes / bytes));
  const uint32_t earlier = counts_.take(Ghosts::name_of(index_[block])).value_or(0);
  usage_[block] = {earlier + 1, static_cast<float>(bytes)};
  rank(block);
}

void Lfu::grew(BlockId block, uint64_t bytes) {
  usage_[block].bytes += bytes;
  rank(block);
}

void Lfu::removed(BlockId block) {
  queue_.remove(block);
  counts_.add(Ghosts::name_of(index_[block]), usage_[block].requests);
}

void Lfu::rank(BlockId block) {
  // Positive floats are ordered as their bits are.
  const uint64_t density = std::bit_cast<uint32_t>(usage_[block].requests / usage_[block].bytes);
  queue_.place(block, 0, density << 32 | clock_++);
}

}  // namespace ucmd
