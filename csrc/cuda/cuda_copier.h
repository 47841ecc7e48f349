#pragma once

#include <mutex>

#include "cuda/slot.h"

namespace ucmd::cuda {

// How the registered arena is reached. docs/gpu.md has the measurements behind the choice.
struct Tuning {
  bool batched_dma;               // cuMemcpyBatchAsync may be used.
  uint64_t dma_from_piece_bytes;  // Pieces this long go by DMA, and shorter ones are staged,
  uint64_t direct_below_bytes;    // unless the whole batch is so small that a kernel is quicker.
  unsigned device_blocks;         // Thread blocks of a kernel that stays on the GPU.
  unsigned host_blocks;           // Of one that reaches host memory, and so runs far longer.
};

// Copies one GPU's tensors on streams of its own. It never waits for the whole device.
//
// A copy is queued only after its gate has opened, not behind it on the GPU. So what a killed or
// cancelled client has queued is over in moments, however much work the engine has waiting.
class CudaCopier final : public Copier {
 public:
  CudaCopier(int device, Handle context, Handle kernel, const std::vector<SlotResources>& slots,
             const Tuning& tuning);
  ~CudaCopier() override;

  // A gate that opens once the stream's work so far is done. Any thread may call this.
  Gate gate_after(Handle stream);

  size_t slots() const override { return slots_.size(); }
  uint32_t batch_bytes() const override { return batch_bytes_; }
  int device() const override { return device_; }
  bool passed(Gate gate) override;
  void retire(Gate gate) override;
  void start(size_t slot, const Batch& batch) override;
  void finish(size_t slot) override;

 private:
  void split_by_registration(const Batch& batch);
  void queue(Slot& slot, const Batch& batch);

  int device_;
  Handle context_;
  Tuning tuning_;
  uint32_t batch_bytes_;
  std::vector<Slot> slots_;
  std::vector<Segment> registered_;
  std::vector<Segment> unregistered_;
  std::mutex mutex_;
  std::vector<Handle> idle_events_;
};

}  // namespace ucmd::cuda
