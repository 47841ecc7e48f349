#include "cuda/cuda_copier.h"

#include <bit>

namespace ucmd::cuda {

Shape Shape::of(const Layout& layout) {
  const uint32_t runs = layout.runs().size();
  const uint32_t word_bytes = layout.alignment() >= 16 ? 16 : layout.alignment() >= 4 ? 4 : 1;
  return {std::bit_floor(runs), std::bit_floor(layout.block_bytes() / runs), word_bytes};
}

CudaCopier::CudaCopier(int device, Handle context, Handle kernel,
                       const std::vector<SlotResources>& slots, const CopierOptions& options)
    : device_(device), context_(context), options_(options) {
  if (options.batched_dma && !driver().copy_batch)
    throw CopyError("the driver is older than CUDA 13");
  for (const SlotResources& resources : slots) {
    slots_.emplace_back(resources, kernel, options.batched_dma);
  }
}

CudaCopier::~CudaCopier() {
  for (const Handle event : idle_events_) driver().destroy_event(event);
}

Gate CudaCopier::gate_after(Handle stream) {
  const ContextScope scope(context_);
  int capturing = 0;
  check(driver().stream_is_capturing(stream, &capturing), "cuStreamIsCapturing");
  if (capturing != 0) throw std::invalid_argument("a transfer cannot be part of a CUDA graph");
  const std::lock_guard lock(mutex_);
  if (idle_events_.empty()) {
    Handle event;
    check(driver().create_event(&event, kEventDisableTiming), "cuEventCreate");
    idle_events_.push_back(event);
  }
  const Handle event = idle_events_.back();
  check(driver().record_event(event, stream), "cuEventRecord");
  idle_events_.pop_back();
  return event;
}

void CudaCopier::follow_layers(const LayerProgress& progress, uint32_t layers, Handle stream) {
  const ContextScope scope(context_);
  progress.for_each_gate(
      layers, [&](Gate gate) { check(driver().wait_event(stream, gate, 0), "cuStreamWaitEvent"); });
}

void CudaCopier::set_paths(Shape shape, PathsBySize paths) {
  const std::lock_guard lock(mutex_);
  paths_[shape] = std::move(paths);
}

bool CudaCopier::passed(Gate gate) {
  const ContextScope scope(context_);
  return await_briefly(gate);
}

void CudaCopier::retire(Gate gate) {
  const std::lock_guard lock(mutex_);
  idle_events_.push_back(gate);
}

void CudaCopier::start(size_t slot, const Batch& batch) {
  const ContextScope scope(context_);
  try {
    queue(slots_[slot], batch);
  } catch (...) {
    slots_[slot].drain();
    throw;
  }
}

void CudaCopier::finish(size_t slot) {
  try {
    const ContextScope scope(context_);
    while (!slots_[slot].await_briefly()) {
    }
  } catch (...) {
    slots_[slot].drain();
    throw;
  }
}

void CudaCopier::queue(Slot& slot, const Batch& batch) {
  const Path path = choose_path(batch);
  split_by_registration(batch, path == Path::kBounced ? 0 : batch.registered_bytes);
  slot.begin(batch);
  slot.copy_bounced(unregistered_, options_.host_blocks);
  if (path == Path::kDma) slot.queue_dma(registered_);
  if (path == Path::kKernel) slot.queue_kernel(registered_, batch.storing, options_.host_blocks);
  if (path == Path::kStaged) slot.queue_staged(registered_, options_.device_blocks);
  slot.queue_kernel(batch.pool_reads, false, options_.device_blocks);
  slot.queue_kernel(batch.pool_writes, true, options_.device_blocks);
  slot.end();
}

Path CudaCopier::choose_path(const Batch& batch) {
  uint64_t bytes = 0;
  for (const Segment& segment : batch.dram) bytes += segment.bytes;
  Path chosen = options_.default_path;
  const std::lock_guard lock(mutex_);
  if (const auto measured = paths_.find(Shape::of(*batch.layout)); measured != paths_.end()) {
    for (const auto& [from_bytes, path] : measured->second) {
      if (bytes >= from_bytes) chosen = path;
    }
  }
  // It was measured with whole runs. Gathering from another namespace can cut them into many DMAs.
  const uint64_t run_bytes = batch.layout->block_bytes() / batch.layout->runs().size();
  const bool fragmented =
      bytes < batch.dram.size() * std::min<uint64_t>(run_bytes, batch.page_bytes) / 2;
  return chosen == Path::kDma && fragmented ? options_.default_path : chosen;
}

void CudaCopier::split_by_registration(const Batch& batch, uint64_t registered_bytes) {
  registered_.clear();
  unregistered_.clear();
  for (Segment rest : batch.dram) {
    while (rest.bytes > 0) {
      const uint64_t position = rest.address - batch.arena;
      const uint32_t bytes =
          std::min<uint64_t>(rest.bytes, kRegistrationBytes - position % kRegistrationBytes);
      (position < registered_bytes ? registered_ : unregistered_)
          .push_back({rest.address, rest.block_id, rest.offset, bytes});
      rest = {rest.address + bytes, rest.block_id, rest.offset + bytes, rest.bytes - bytes};
    }
  }
}

}  // namespace ucmd::cuda
