#include <sys/prctl.h>

#include <csignal>
#include <system_error>

#include "bindings/bindings.h"
#include "cache/tier.h"
#include "client/layout.h"
#include "common/memfd.h"
#include "common/memory.h"
#include "ipc/protocol.h"

namespace ucmd::bindings {
namespace {

void translate_system_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

void bind_common(nb::module_& module) {
  nb::register_exception_translator(translate_system_error);
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("RINGS_BYTES") = sizeof(SharedRings);
  module.attr("MAX_LOOKUP_KEYS") = kMaxLookupKeys;
  module.attr("MAX_LOCATED_KEYS") = kMaxLocatedKeys;
  module.attr("MAX_TASK_BYTES") = kMaxTaskBytes;
  module.attr("ALL_BLOCKS") = kAllBlocks;
  module.attr("MAX_GROUPS") = kMaxGroups;
  module.attr("MAX_SHARDS") = kMaxShards;
  module.attr("MAX_POOLS") = kMaxPlaces - 1;
  module.attr("MAX_DESCRIPTION_BYTES") = kMaxDescriptionBytes;
  module.attr("MAX_BLOCK_BYTES") = kMaxBlockBytes;
  module.attr("MAX_RUNS") = kMaxRuns;

  module.def("allocate_from_nodes", &allocate_from_nodes);
  module.def("die_with_parent", [] { prctl(PR_SET_PDEATHSIG, SIGKILL); });
  module.def("create_memfd", &create_memfd);
  module.def("create_sealed_memfd", &create_sealed_memfd, nb::arg(), nb::arg(),
             nb::arg("huge_pages") = false, nb::arg("may_grow") = false);
  module.def("punch_hole", &punch_hole, WithoutGil());
  module.def("default_history_bytes", &default_history_bytes);
  module.def("table_bytes", &EntryTable::bytes_for);

  using Self = Handle<Mapping>;
  nb::class_<Self>(module, "Mapping")
      .def("__init__",
           [](Self* self, int descriptor, size_t bytes) {
             new (self) Self{std::make_shared<Mapping>(descriptor, bytes)};
           })
      .def_prop_ro("address", [](Self& self) { return reinterpret_cast<Address>(self->data()); })
      .def_prop_ro("size", [](Self& self) { return self->size(); })
      .def(
          "allocate",
          [](Self& self, int descriptor, size_t offset, size_t bytes) {
            self->allocate(descriptor, offset, bytes);
          },
          WithoutGil())
      .def(
          "populate",
          [](Self& self, size_t offset, size_t bytes) { self->populate(offset, bytes); },
          WithoutGil())
      .def(
          "lock", [](Self& self, size_t bytes, bool lazily) { self->lock(bytes, lazily); },
          WithoutGil())
      .def(
          "unlock_from", [](Self& self, size_t offset) { self->unlock_from(offset); }, WithoutGil())
      .def("close", [](Self& self) { self->unmap(); }, WithoutGil());
}

}  // namespace ucmd::bindings

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // A forked child leaks its parent's objects on purpose.
  ucmd::bindings::bind_common(module);
  ucmd::bindings::bind_server(module);
  ucmd::bindings::bind_simulator(module);
  ucmd::bindings::bind_client(module);
  ucmd::bindings::bind_cuda(module);
}
