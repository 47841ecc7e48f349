// The gather/scatter kernel. NVRTC compiles it for the GPU, and the tests compile it for the CPU.
#ifndef UCMD_CUDA_COPY_KERNEL_H_
#define UCMD_CUDA_COPY_KERNEL_H_

#include "client/addressing.h"

namespace ucmd {

constexpr unsigned kKernelThreads = 256;

struct KernelArguments {
  Address runs;
  Address tiles;
  unsigned run_count;
  unsigned tile_count;
  unsigned uniform_run_bytes;  // 0 if the runs differ in length.
  unsigned alignment;
  unsigned storing;
};

struct alignas(16) Word16 {
  unsigned long long low, high;
};

// Neighbouring threads move neighbouring words. Each reads several before it writes any, which
// hides the latency of memory with few thread blocks.
template <typename Word>
UCMD_ANYWHERE void copy_tile(const KernelArguments& job, const Segment& tile, unsigned thread) {
  constexpr unsigned kWords = 4;
  constexpr unsigned kStep = kKernelThreads * sizeof(Word);
  const Run* runs = reinterpret_cast<const Run*>(job.runs);
  for (unsigned first = thread * sizeof(Word); first < tile.bytes; first += kWords * kStep) {
    Word words[kWords];
    Address targets[kWords];
    for (unsigned i = 0; i < kWords; ++i) {
      const unsigned at = first + i * kStep;
      if (at >= tile.bytes) continue;
      const unsigned offset = tile.offset + at;
      const Run* run = job.uniform_run_bytes != 0 ? runs + offset / job.uniform_run_bytes
                                                  : run_at(runs, job.run_count, offset);
      const Address tensor = tensor_address(*run, tile.block_id, offset);
      const Address packed = tile.address + at;
      words[i] = *reinterpret_cast<const Word*>(job.storing ? tensor : packed);
      targets[i] = job.storing ? packed : tensor;
    }
    for (unsigned i = 0; i < kWords; ++i) {
      if (first + i * kStep < tile.bytes) *reinterpret_cast<Word*>(targets[i]) = words[i];
    }
  }
}

UCMD_ANYWHERE void copy_tiles(const KernelArguments& job, unsigned block, unsigned blocks,
                              unsigned thread) {
  for (unsigned index = block; index < job.tile_count; index += blocks) {
    const Segment tile = reinterpret_cast<const Segment*>(job.tiles)[index];
    if (job.alignment >= 16) {
      copy_tile<Word16>(job, tile, thread);
    } else if (job.alignment >= 4) {
      copy_tile<unsigned>(job, tile, thread);
    } else {
      copy_tile<unsigned char>(job, tile, thread);
    }
  }
}

}  // namespace ucmd

#ifdef __CUDACC__
extern "C" __global__ void __launch_bounds__(ucmd::kKernelThreads)
    ucmd_copy(const ucmd::KernelArguments job) {
  ucmd::copy_tiles(job, blockIdx.x, gridDim.x, threadIdx.x);
}
#endif

#endif
