// How a block's packed bytes map to an engine's tensors. The CPU copier and the CUDA kernel share
// this file; NVRTC compiles it too, so it includes nothing.
#ifndef UCMD_CLIENT_ADDRESSING_H_
#define UCMD_CLIENT_ADDRESSING_H_

#ifdef __CUDACC__
#define UCMD_ANYWHERE __device__ __forceinline__
#else
#define UCMD_ANYWHERE inline
#endif

namespace ucmd {

using Address = unsigned long long;

// Bytes that are adjacent both in a tensor and in the packed block.
struct Run {
  Address address;  // In block 0.
  long long block_stride;
  unsigned offset;  // In the packed block.
  unsigned bytes;
};

// Part of one packed block, at rest in the arena, a pool or a staging buffer.
struct Segment {
  Address address;
  unsigned block_id;
  unsigned offset;
  unsigned bytes;
};

// The run that holds the byte at `offset`.
UCMD_ANYWHERE const Run* run_at(const Run* runs, unsigned count, unsigned offset) {
  while (count > 1) {
    const unsigned half = count / 2;
    if (runs[half].offset <= offset) runs += half;
    count -= half;
  }
  return runs;
}

UCMD_ANYWHERE Address tensor_address(const Run& run, unsigned block_id, unsigned offset) {
  return run.address + run.block_stride * block_id + (offset - run.offset);
}

}  // namespace ucmd

#endif
