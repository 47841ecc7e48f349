#include "cuda/slot.h"

#include <cstring>

#include "common/memory.h"
#include "cuda/copy_kernel.h"

namespace ucmd::cuda {
namespace {

constexpr uint32_t kTileBytes = 64 << 10;
constexpr uint32_t kBufferAlignment = 256;
constexpr size_t kMinBatchedDmas = 4;

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

}  // namespace

void Slot::begin(const Batch& batch) {
  batch_ = &batch;
  table_used_ = 0;
  buffered_tiles_.clear();
  dmas_.clear();
}

void Slot::end() {
  check(driver().record_event(resources_.event, resources_.stream), "cuEventRecord");
}

void Slot::queue_kernel(std::span<const Segment> segments, bool storing, unsigned max_blocks) {
  cut_into_tiles(segments, kTileBytes, tiles_);
  launch(tiles_, storing, max_blocks);
}

void Slot::queue_dma(std::span<const Segment> segments) {
  // Two tensors may be neighbours by chance, and a DMA must stay within one allocation.
  const bool one_tensor = batch_->layout->runs().size() == 1;
  for (const Segment& segment : segments) {
    batch_->layout->for_each_piece(segment, [&](Address tensor, Address host, uint32_t bytes) {
      Dma* last = one_tensor && !dmas_.empty() ? &dmas_.back() : nullptr;
      if (last && last->host + last->bytes == host && last->device + last->bytes == tensor &&
          !starts_registration(host)) {
        last->bytes += bytes;
      } else {
        dmas_.push_back({host, tensor, bytes});
      }
    });
  }
  flush_dmas();
}

void Slot::queue_staged(std::span<const Segment> segments, unsigned max_blocks) {
  cut_into_tiles(segments, kTileBytes, tiles_);
  std::ranges::sort(tiles_, {}, &Segment::address);
  const Address staging_end = resources_.staging + resources_.staging_bytes;
  for (Segment tile : tiles_) {
    Dma* last = dmas_.empty() ? nullptr : &dmas_.back();
    // A gap of less than a page is the padding of a block of ours, so the DMA may cover it.
    const bool adjacent = last && tile.address - (last->host + last->bytes) < batch_->page_bytes &&
                          !starts_registration(tile.address);
    if (!adjacent || last->device + (tile.address - last->host) + tile.bytes > staging_end) {
      Address next = last ? round_up(last->device + last->bytes, kBufferAlignment) : 0;
      if (!last || next + tile.bytes > staging_end) {
        flush_staged(max_blocks);
        next = resources_.staging;
      }
      last = &dmas_.emplace_back(Dma{tile.address, next, 0});
    }
    last->bytes = tile.address - last->host + tile.bytes;
    tile.address = last->device + (tile.address - last->host);
    buffered_tiles_.push_back(tile);
  }
  flush_staged(max_blocks);
}

// The stream's order makes it safe to reuse the staging buffer at once.
void Slot::flush_staged(unsigned max_blocks) {
  if (!batch_->storing) flush_dmas();
  launch(buffered_tiles_, batch_->storing, max_blocks);
  buffered_tiles_.clear();
  flush_dmas();
}

void Slot::copy_bounced(std::span<const Segment> segments, unsigned max_blocks) {
  cut_into_tiles(segments, kTileBytes, tiles_);
  for (std::span<const Segment> rest = tiles_; !rest.empty();) {
    size_t used = 0;
    for (Segment tile : rest) {
      if (used + tile.bytes > resources_.bounce_bytes) break;
      if (!batch_->storing) {
        std::memcpy(pointer(resources_.bounce + used), pointer(tile.address), tile.bytes);
      }
      tile.address = resources_.bounce + used;
      buffered_tiles_.push_back(tile);
      used += round_up(tile.bytes, kBufferAlignment);
    }
    launch(buffered_tiles_, batch_->storing, max_blocks);
    synchronize();
    for (size_t i = 0; batch_->storing && i < buffered_tiles_.size(); ++i) {
      std::memcpy(pointer(rest[i].address), pointer(buffered_tiles_[i].address), rest[i].bytes);
    }
    rest = rest.subspan(buffered_tiles_.size());
    buffered_tiles_.clear();
  }
}

void Slot::launch(std::span<const Segment> tiles, bool storing, unsigned max_blocks) {
  const Layout& layout = *batch_->layout;
  const size_t runs_bytes = layout.runs().size_bytes();
  const size_t most_tiles = (resources_.table_bytes - runs_bytes) / sizeof(Segment);
  while (!tiles.empty()) {
    const auto part = tiles.first(std::min(tiles.size(), most_tiles));
    tiles = tiles.subspan(part.size());
    // An upload reads its part of the table only when the stream gets to it.
    const size_t bytes = runs_bytes + part.size_bytes();
    if (table_used_ + bytes > resources_.table_bytes) synchronize();
    const Address host = resources_.host_table + table_used_;
    const Address device = resources_.device_table + table_used_;
    table_used_ += bytes;
    std::memcpy(pointer(host), layout.runs().data(), runs_bytes);
    std::memcpy(pointer(host + runs_bytes), part.data(), part.size_bytes());
    check(driver().copy(device, host, bytes, resources_.stream), "cuMemcpyAsync");

    KernelArguments arguments{device,
                              device + runs_bytes,
                              static_cast<unsigned>(layout.runs().size()),
                              static_cast<unsigned>(part.size()),
                              layout.uniform_run_bytes(),
                              layout.alignment(),
                              storing};
    void* parameters[] = {&arguments};
    check(driver().launch(kernel_, std::min(arguments.tile_count, max_blocks), 1, 1, kKernelThreads,
                          1, 1, 0, resources_.stream, parameters, nullptr),
          "cuLaunchKernel");
  }
}

void Slot::flush_dmas() {
  std::vector<Address> hosts, devices;
  std::vector<size_t> sizes;
  for (const Dma& dma : dmas_) {
    hosts.push_back(dma.host);
    devices.push_back(dma.device);
    sizes.push_back(dma.bytes);
  }
  dmas_.clear();
  auto& to = batch_->storing ? hosts : devices;
  auto& from = batch_->storing ? devices : hosts;
  if (batched_dma_ && sizes.size() >= kMinBatchedDmas) {
    CopyAttributes attributes;
    size_t first = 0;
    check(driver().copy_batch(to.data(), from.data(), sizes.data(), sizes.size(), &attributes,
                              &first, 1, resources_.stream),
          "cuMemcpyBatchAsync");
    return;
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    check(driver().copy(to[i], from[i], sizes[i], resources_.stream), "cuMemcpyAsync");
  }
}

bool Slot::starts_registration(Address host) const {
  return (host - batch_->arena) % kRegistrationBytes == 0;
}

void Slot::synchronize() {
  end();
  while (!await_briefly()) {
  }
  table_used_ = 0;
}

}  // namespace ucmd::cuda
