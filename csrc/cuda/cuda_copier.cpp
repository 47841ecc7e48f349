#include "cuda/cuda_copier.h"

namespace ucmd::cuda {

CudaCopier::CudaCopier(int device, Handle context, Handle kernel,
                       const std::vector<SlotResources>& slots, const Tuning& tuning)
    : device_(device), context_(context), tuning_(tuning), batch_bytes_(slots.at(0).staging_bytes) {
  if (tuning.batched_dma && !driver().copy_batch)
    throw CopyError("the driver is older than CUDA 13");
  for (const SlotResources& resources : slots) {
    slots_.emplace_back(resources, kernel, tuning.batched_dma);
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
  split_by_registration(batch);
  uint64_t bytes = 0;
  for (const Segment& segment : registered_) bytes += segment.bytes;
  const uint64_t piece_bytes = batch.layout->block_bytes() / batch.layout->runs().size();

  slot.begin(batch);
  slot.copy_bounced(unregistered_, tuning_.host_blocks);
  if (piece_bytes >= tuning_.dma_from_piece_bytes) {
    slot.queue_dma(registered_);
  } else if (bytes < tuning_.direct_below_bytes) {
    slot.queue_kernel(registered_, batch.storing, tuning_.host_blocks);
  } else {
    slot.queue_staged(registered_, tuning_.device_blocks);
  }
  slot.queue_kernel(batch.pool_reads, false, tuning_.device_blocks);
  slot.queue_kernel(batch.pool_writes, true, tuning_.device_blocks);
  slot.end();
}

void CudaCopier::split_by_registration(const Batch& batch) {
  registered_.clear();
  unregistered_.clear();
  for (Segment rest : batch.dram) {
    while (rest.bytes > 0) {
      const uint64_t position = rest.address - batch.arena;
      const uint32_t bytes =
          std::min<uint64_t>(rest.bytes, kRegistrationBytes - position % kRegistrationBytes);
      (position < batch.registered_bytes ? registered_ : unregistered_)
          .push_back({rest.address, rest.block_id, rest.offset, bytes});
      rest = {rest.address + bytes, rest.block_id, rest.offset + bytes, rest.bytes - bytes};
    }
  }
}

}  // namespace ucmd::cuda
