#pragma once

#include "client/copier.h"
#include "cuda/copy_kernel.h"
#include "cuda/driver.h"

namespace ucmd::cuda {

// The arena is registered in parts of this size, and no one DMA may span two. A part holds the
// driver's locks for under a millisecond.
constexpr uint64_t kRegistrationBytes = 8 << 20;

// Made and freed by Python, since freeing GPU memory waits for the whole device.
struct SlotResources {
  Handle stream;
  Handle event;
  Address staging;  // On the GPU.
  uint32_t staging_bytes;
  Address bounce;  // Pinned.
  uint32_t bounce_bytes;
  Address host_table;  // Pinned: what the kernel is to copy.
  uint32_t host_table_bytes;
  Address device_table;  // A copy of its start. The kernel reads the rest from the host.
  uint32_t device_table_bytes;
};

// One stream, and the ways of queueing a batch's segments on it. The context must be current.
class Slot {
 public:
  Slot(const SlotResources& resources, Handle kernel, bool batched_dma)
      : resources_(resources), kernel_(kernel), batched_dma_(batched_dma) {}

  Handle stream() const { return resources_.stream; }
  void begin(const Batch& batch);
  // The kernel reaches the segments themselves: in a pool, or in the registered arena.
  void queue_kernel(std::span<const Segment> segments, bool storing, unsigned max_blocks);
  // One DMA for each piece, straight between the tensors and the registered arena.
  void queue_dma(std::span<const Segment> segments);
  // Long DMAs between the registered arena and the staging buffer, and a brief kernel from there.
  void queue_staged(std::span<const Segment> segments, unsigned max_blocks);
  // For a part of the arena that is not registered. It is complete on return.
  void copy_bounced(std::span<const Segment> segments, unsigned max_blocks);
  void end();

  bool await_briefly() const { return cuda::await_briefly(resources_.event); }
  // Returns once nothing is queued, as far as a failing driver allows.
  void drain() const { driver().synchronize_stream(resources_.stream); }

 private:
  struct Dma {
    Address host;
    Address device;
    size_t bytes;
  };

  void launch(std::span<const Segment> tiles, bool storing, unsigned max_blocks);
  void launch(KernelArguments arguments, unsigned max_blocks);
  // These two put their part of the table where the kernel is to read it, and return that address.
  Address place_runs(std::span<const Run> runs);
  Address place_tiles(std::span<const Segment> tiles);
  void flush_dmas();
  void flush_staged(unsigned max_blocks);
  bool in_one_registration(Address host, Address other) const;
  void synchronize();

  SlotResources resources_;
  Handle kernel_;
  bool batched_dma_;
  const Batch* batch_ = nullptr;
  size_t runs_bytes_ = 0;   // The table has the last layout's runs,
  size_t tiles_bytes_ = 0;  // and then the tiles of the kernels that are queued.
  std::vector<Segment> tiles_;
  std::vector<Segment> buffered_tiles_;
  std::vector<Dma> dmas_;
};

}  // namespace ucmd::cuda
