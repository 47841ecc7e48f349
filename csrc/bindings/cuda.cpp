#include "bindings/bindings.h"
#include "client/transfer.h"
#include "cuda/cuda_copier.h"
#include "kernel_source.h"

namespace ucmd::bindings {
namespace {

using cuda::CudaCopier;
using SegmentTuple = std::tuple<Address, uint32_t, uint32_t, uint32_t>;

CudaCopier& cuda_copier_of(const Handle<Copier>& copier) {
  return dynamic_cast<CudaCopier&>(*copier.shared);
}

// One batch outside any transfer, on the first slot's stream, for testing and timing the paths.
// With no arena, the segments are on a GPU.
void queue_copy(const Handle<Copier>& copier, const Handle<const Layout>& layout, bool storing,
                const std::vector<SegmentTuple>& segments, Address arena) {
  Batch batch{.storing = storing,
              .layout = layout.shared.get(),
              .page_bytes = 4096,
              .arena = arena,
              .registered_bytes = UINT64_MAX};
  auto& list = arena != 0 ? batch.dram : storing ? batch.pool_writes : batch.pool_reads;
  for (const auto& [address, block_id, offset, bytes] : segments) {
    list.push_back({address, block_id, offset, bytes});
  }
  copier->start(0, batch);
}

}  // namespace

void bind_cuda(nb::module_& module) {
  using cuda::Path;
  using cuda::Shape;
  using cuda::SlotResources;
  using DriverHandle = cuda::Handle;
  module.attr("REGISTRATION_BYTES") = cuda::kRegistrationBytes;
  module.attr("KERNEL_SOURCE") = cuda::kKernelSource;
  module.attr("ADDRESSING_SOURCE") = cuda::kAddressingSource;

  nb::class_<SlotResources>(module, "CudaSlot")
      .def(nb::init<DriverHandle, DriverHandle, Address, uint32_t, Address, uint32_t, Address,
                    uint32_t, Address, uint32_t>());
  nb::enum_<Path>(module, "CudaPath")
      .value("bounced", Path::kBounced)
      .value("staged", Path::kStaged)
      .value("dma", Path::kDma)
      .value("kernel", Path::kKernel);
  module.def("cuda_copier", [](int device, DriverHandle context, DriverHandle kernel,
                               const std::vector<SlotResources>& slots, Path path, bool batched_dma,
                               uint32_t batch_bytes, unsigned device_blocks, unsigned host_blocks) {
    return Handle<Copier>{std::make_shared<CudaCopier>(
        device, context, kernel, slots,
        cuda::CopierOptions{path, batched_dma, batch_bytes, device_blocks, host_blocks})};
  });
  module.def("cuda_gate", [](const Handle<Copier>& copier, DriverHandle stream) {
    return cuda_copier_of(copier).gate_after(stream);
  });
  module.def("cuda_follow_layers",
             [](const Handle<Copier>& copier, const Handle<Transfer>& transfer, uint32_t layers,
                DriverHandle stream) {
               cuda_copier_of(copier).follow_layers(transfer->layers(), layers, stream);
             });
  module.def("cuda_shape", [](const Handle<const Layout>& layout) {
    const Shape shape = Shape::of(*layout.shared);
    return std::tuple(shape.runs, shape.run_bytes, shape.word_bytes);
  });
  module.def("cuda_set_paths", [](const Handle<Copier>& copier, const Handle<const Layout>& layout,
                                  cuda::PathsBySize paths) {
    cuda_copier_of(copier).set_paths(Shape::of(*layout.shared), std::move(paths));
  });
  module.def("cuda_queue_copy", &queue_copy, WithoutGil());
}

}  // namespace ucmd::bindings
