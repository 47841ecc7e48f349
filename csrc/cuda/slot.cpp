#include "cuda/slot.h"

#include <cstring>

#include "common/memory.h"

namespace ucmd::cuda {
namespace {

constexpr uint32_t kTileBytes = 64 << 10;
constexpr uint32_t kBufferAlignment = 256;

// The start of the table. It describes the copy that takes the runs after it to the GPU.
struct TableHeader {
  Run run;
  Segment tile;
};

void* pointer(Address address) { return reinterpret_cast<void*>(address); }

}  // namespace

void Slot::begin(const Batch& batch) {
  batch_ = &batch;
  // The tiles of earlier layers must stay in the table until the GPU has read them.
  if (!batch.layer_wise || driver().query_event(resources_.event) == 0) tiles_bytes_ = 0;
  if (batch.layer_wise) check(driver().wait_event(stream(), batch.gate, 0), "cuStreamWaitEvent");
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
  // The layout has merged the runs within a block. Of two blocks, different runs may be neighbours
  // by chance, and a DMA must stay within one allocation.
  const bool one_run = batch_->layout->runs().size() == 1;
  for (const Segment& segment : segments) {
    batch_->layout->for_each_piece(segment, [&](Address tensor, Address host, uint32_t bytes) {
      Dma* last = one_run && !dmas_.empty() ? &dmas_.back() : nullptr;
      if (last && last->host + last->bytes == host && last->device + last->bytes == tensor &&
          in_one_registration(last->host, host)) {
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
                          in_one_registration(last->host, tile.address);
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
  if (tiles.empty()) return;
  const Layout& layout = *batch_->layout;
  const Address runs = place_runs(layout.runs());
  const size_t room = resources_.host_table_bytes - sizeof(TableHeader) - runs_bytes_;
  while (!tiles.empty()) {
    const auto part = tiles.first(std::min(tiles.size(), room / sizeof(Segment)));
    tiles = tiles.subspan(part.size());
    // The GPU reads a part of the table only when the stream gets to it.
    if (tiles_bytes_ + part.size_bytes() > room) synchronize();
    uint64_t bits = layout.alignment();
    for (const Segment& tile : part) bits |= tile.address | tile.offset | tile.bytes;
    launch({runs, place_tiles(part), static_cast<unsigned>(layout.runs().size()),
            static_cast<unsigned>(part.size()), layout.uniform_run_bytes(),
            static_cast<unsigned>(bits & -bits), storing},
           max_blocks);
  }
}

void Slot::launch(KernelArguments arguments, unsigned max_blocks) {
  void* parameters[] = {&arguments};
  check(driver().launch(kernel_, std::min(arguments.tile_count, max_blocks), 1, 1, kKernelThreads,
                        1, 1, 0, resources_.stream, parameters, nullptr),
        "cuLaunchKernel");
}

// A DMA to the GPU would wait its turn behind those of a load, so a store must queue none. The
// kernel itself fetches the runs, which it reads for every word and so wants close by.
Address Slot::place_runs(std::span<const Run> runs) {
  const unsigned bytes = runs.size_bytes();
  const Address host = resources_.host_table + sizeof(TableHeader);
  const Address device = resources_.device_table + sizeof(TableHeader);
  const bool fits = sizeof(TableHeader) + bytes <= resources_.device_table_bytes;
  if (bytes != runs_bytes_ || std::memcmp(pointer(host), runs.data(), bytes) != 0) {
    if (tiles_bytes_ > 0) synchronize();  // A layer of another group has yet to be copied.
    runs_bytes_ = 0;                      // In case the launch fails.
    const TableHeader header{{device, 0, 0, bytes}, {host, 0, 0, bytes}};
    std::memcpy(pointer(resources_.host_table), &header, sizeof(header));
    std::memcpy(pointer(host), runs.data(), bytes);
    if (fits) {
      launch({.runs = resources_.host_table + offsetof(TableHeader, run),
              .tiles = resources_.host_table + offsetof(TableHeader, tile),
              .run_count = 1,
              .tile_count = 1,
              .uniform_run_bytes = bytes,
              .alignment = alignof(Run),
              .storing = false},
             1);
    }
    runs_bytes_ = bytes;
  }
  return fits ? device : host;
}

// A store has few tiles, each read once. A load from a pool may have hundreds of thousands.
Address Slot::place_tiles(std::span<const Segment> tiles) {
  const size_t offset = sizeof(TableHeader) + runs_bytes_ + tiles_bytes_;
  const Address host = resources_.host_table + offset;
  const Address device = resources_.device_table + offset;
  std::memcpy(pointer(host), tiles.data(), tiles.size_bytes());
  tiles_bytes_ += tiles.size_bytes();
  if (batch_->storing || offset + tiles.size_bytes() > resources_.device_table_bytes) return host;
  check(driver().copy(device, host, tiles.size_bytes(), resources_.stream), "cuMemcpyAsync");
  return device;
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
  if (batched_dma_ && sizes.size() > 1) {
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

bool Slot::in_one_registration(Address host, Address other) const {
  return (host - batch_->arena) / kRegistrationBytes ==
         (other - batch_->arena) / kRegistrationBytes;
}

void Slot::synchronize() {
  end();
  while (!await_briefly()) {
  }
  tiles_bytes_ = 0;
}

}  // namespace ucmd::cuda
