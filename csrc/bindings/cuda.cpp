#include "bindings/bindings.h"
#include "cuda/cuda_copier.h"
#include "kernel_source.h"

namespace ucmd::bindings {
namespace {

using cuda::CudaCopier;
using SegmentTuple = std::tuple<Address, uint32_t, uint32_t, uint32_t>;

CudaCopier& cuda_copier_of(const Handle<Copier>& copier) {
  return dynamic_cast<CudaCopier&>(*copier.shared);
}

// One batch outside any transfer, for the self-test. With no arena, the segments are in a pool.
void copy_now(const Handle<Copier>& copier, const Handle<const Layout>& layout, bool storing,
              const std::vector<SegmentTuple>& segments, Address arena, uint64_t registered_bytes) {
  Batch batch{.storing = storing,
              .layout = layout.shared.get(),
              .page_bytes = 4096,
              .arena = arena,
              .registered_bytes = registered_bytes};
  auto& list = arena != 0 ? batch.dram : storing ? batch.pool_writes : batch.pool_reads;
  for (const auto& [address, block_id, offset, bytes] : segments) {
    list.push_back({address, block_id, offset, bytes});
  }
  copier->start(0, batch);
  copier->finish(0);
}

}  // namespace

void bind_cuda(nb::module_& module) {
  using cuda::SlotResources;
  using cuda::Tuning;
  using DriverHandle = cuda::Handle;
  module.attr("REGISTRATION_BYTES") = cuda::kRegistrationBytes;
  module.attr("KERNEL_SOURCE") = cuda::kKernelSource;
  module.attr("ADDRESSING_SOURCE") = cuda::kAddressingSource;

  nb::class_<SlotResources>(module, "CudaSlot")
      .def(nb::init<DriverHandle, DriverHandle, Address, uint32_t, Address, uint32_t, Address,
                    Address, uint32_t>());
  module.def("cuda_copier", [](int device, DriverHandle context, DriverHandle kernel,
                               const std::vector<SlotResources>& slots,
                               std::tuple<bool, uint64_t, uint64_t, unsigned, unsigned> tuning) {
    const auto [batched, dma_from, direct_below, device_blocks, host_blocks] = tuning;
    return Handle<Copier>{std::make_shared<CudaCopier>(
        device, context, kernel, slots,
        Tuning{batched, dma_from, direct_below, device_blocks, host_blocks})};
  });
  module.def("cuda_gate", [](const Handle<Copier>& copier, DriverHandle stream) {
    return cuda_copier_of(copier).gate_after(stream);
  });
  module.def("cuda_copy_now", &copy_now, WithoutGil());
}

}  // namespace ucmd::bindings
