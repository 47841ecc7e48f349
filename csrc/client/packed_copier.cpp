#include "client/packed_copier.h"

#include <cstring>

namespace ucmd {

void PackedCopier::start(size_t, const Batch& batch) {
  std::vector<uint32_t> block_ids;
  for (const Segment& segment : batch.dram) {
    if (block_ids.empty() || segment.block_id != block_ids.back())
      block_ids.push_back(segment.block_id);
  }
  if (block_ids.empty()) return;
  const size_t bytes = block_ids.size() * batch.layout->block_bytes();
  if (buffer_.size() < bytes) buffer_.resize(bytes);
  const auto blocks = std::span(buffer_).first(bytes);

  if (batch.storing) move_(batch, block_ids, blocks);
  size_t block = 0;
  for (const Segment& segment : batch.dram) {
    block += segment.block_id != block_ids[block];
    std::byte* packed = &blocks[block * batch.layout->block_bytes() + segment.offset];
    auto* pages = reinterpret_cast<std::byte*>(segment.address);
    std::memcpy(batch.storing ? pages : packed, batch.storing ? packed : pages, segment.bytes);
  }
  if (!batch.storing) move_(batch, block_ids, blocks);
}

}  // namespace ucmd
