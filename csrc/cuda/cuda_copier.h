#pragma once

#include <map>
#include <mutex>

#include "client/layers.h"
#include "cuda/slot.h"

namespace ucmd::cuda {

// The ways between the tensors and the arena. See the methods of Slot.
enum class Path { kBounced, kStaged, kDma, kKernel };

// The path for batches from each size on, by ascending size. ipc/copy/cuda/paths.py measures them.
using PathsBySize = std::vector<std::pair<uint64_t, Path>>;

// Layouts of one shape copy at much the same speed. Each member is a power of two.
struct Shape {
  uint32_t runs;
  uint32_t run_bytes;
  uint32_t word_bytes;

  static Shape of(const Layout& layout);
  auto operator<=>(const Shape&) const = default;
};

struct CopierOptions {
  Path default_path;  // For a shape that has not been measured.
  bool batched_dma;   // cuMemcpyBatchAsync may be used.
  uint32_t batch_bytes;
  unsigned device_blocks;  // Thread blocks of a kernel that stays on the GPU.
  unsigned host_blocks;    // Of one that reaches host memory, and so runs far longer.
};

// Copies one GPU's tensors on streams of its own. It never waits for the whole device.
//
// A copy is queued only after its gate has opened, not behind it on the GPU. So what a killed or
// cancelled client has queued is over in moments, however much work the engine has waiting. A
// layer-wise load does queue behind its gate, so that the engine's host never waits for the GPU. It
// only reads the arena, so it harms nobody if it outlives its grant.
class CudaCopier final : public Copier {
 public:
  CudaCopier(int device, Handle context, Handle kernel, const std::vector<SlotResources>& slots,
             const CopierOptions& options);
  ~CudaCopier() override;

  // Any thread may call these three. The gate opens once the stream's work so far is done.
  Gate gate_after(Handle stream);
  // Makes the stream's later work wait for a load's leading layers, which must be ready.
  void follow_layers(const LayerProgress& progress, uint32_t layers, Handle stream);
  void set_paths(Shape shape, PathsBySize paths);

  size_t slots() const override { return slots_.size(); }
  uint32_t batch_bytes() const override { return options_.batch_bytes; }
  int device() const override { return device_; }
  bool passed(Gate gate) override;
  void retire(Gate gate) override;
  Gate mark(size_t slot) override { return gate_after(slots_[slot].stream()); }
  void start(size_t slot, const Batch& batch) override;
  void finish(size_t slot) override;

 private:
  Path choose_path(const Batch& batch);
  void split_by_registration(const Batch& batch, uint64_t registered_bytes);
  void queue(Slot& slot, const Batch& batch);

  int device_;
  Handle context_;
  CopierOptions options_;
  std::vector<Slot> slots_;
  std::vector<Segment> registered_;
  std::vector<Segment> unregistered_;
  std::mutex mutex_;
  std::vector<Handle> idle_events_;
  std::map<Shape, PathsBySize> paths_;
};

}  // namespace ucmd::cuda
