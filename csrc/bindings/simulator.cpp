#include <nanobind/stl/map.h>

#include <cmath>

#include "bindings/bindings.h"
#include "simulator/replay.h"

namespace ucmd::bindings {
namespace {

// Ids may be signed or unsigned hashes, so they are read modulo 2^64.
std::vector<uint64_t> hash_ids_of(const nb::list& list) {
  std::vector<uint64_t> hash_ids;
  hash_ids.reserve(list.size());
  for (const nb::handle item : list) {
    const double real = PyFloat_CheckExact(item.ptr()) ? PyFloat_AS_DOUBLE(item.ptr()) : 0.5;
    // A table with gaps, as in pandas, has its integers as floats. Large ones have lost digits.
    if (real == std::floor(real) && std::abs(real) < 0x1p53) {
      hash_ids.push_back(static_cast<int64_t>(real));
      continue;
    }
    if (!PyLong_CheckExact(item.ptr())) {
      const std::string shown = nb::repr(item).c_str();
      throw std::invalid_argument("hash_ids has " + (shown.size() > 40 ? "a value" : shown) +
                                  ", which is not an integer");
    }
    hash_ids.push_back(PyLong_AsUnsignedLongLongMask(item.ptr()));
  }
  return hash_ids;
}

using Shapes = std::map<uint32_t, std::vector<std::pair<uint32_t, uint32_t>>>;

ReplayOptions with_shapes(ReplayOptions options, const Shapes& shapes) {
  for (const auto& [block_bytes, groups] : shapes) {
    for (const auto& [window, bytes] : groups)
      options.shapes[block_bytes].push_back({window, {bytes}});
  }
  return options;
}

}  // namespace

void bind_simulator(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<>())
      .def(
          "add",
          [](Trace& trace, double milliseconds, const nb::bytes& task, uint32_t block_bytes,
             uint32_t decoded_blocks, const nb::list& hash_ids, uint32_t reply_tokens,
             uint32_t engine_blocks, uint32_t computed_blocks) {
            const auto time = std::chrono::duration<double, std::milli>(milliseconds);
            trace.add({std::chrono::duration_cast<Duration>(time),
                       {task.c_str(), task.size()},
                       block_bytes,
                       decoded_blocks,
                       reply_tokens,
                       engine_blocks,
                       computed_blocks},
                      hash_ids_of(hash_ids));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("reply_tokens") = 0,
          nb::arg("engine_blocks") = 0, nb::arg("computed_blocks") = 0)
      .def("sort_by_time", &Trace::sort_by_time)
      .def(
          "model_engines",
          [](Trace& trace, size_t engines, uint32_t pages, uint32_t page_bytes,
             const Shapes& shapes) {
            model_engines(trace, engines,
                          with_shapes({"lru", pages, page_bytes, 0, false}, shapes));
          },
          WithoutGil())
      .def_prop_ro("requests", [](const Trace& trace) { return trace.requests().size(); })
      .def_prop_ro("requested_blocks", &Trace::requested_blocks)
      .def_prop_ro("unique_blocks", &Trace::unique_blocks)
      .def_prop_ro("unique_blocks_by_size", &Trace::unique_blocks_by_size);

  using Self = Handle<Replay>;
  nb::class_<Self>(module, "Replay")
      .def(
          "__init__",
          [](Self* self, const Trace& trace, const std::string& policy, uint32_t pages,
             uint32_t page_bytes, std::optional<uint64_t> history_bytes, bool may_decline,
             const Shapes& shapes, uint64_t drive_pages) {
            const ReplayOptions options{policy,      pages, page_bytes, history_bytes,
                                        may_decline, {},    drive_pages};
            new (self) Self{make_replay(trace, with_shapes(options, shapes))};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
          nb::arg("shapes") = Shapes(), nb::arg("drive_pages") = 0, nb::keep_alive<1, 2>())
      .def(
          "advance", [](Self& self, size_t requests) { return self->advance(requests); },
          WithoutGil())
      .def("reset_counts", [](Self& self) { self->reset_counts(); })
      .def_prop_ro("engine_blocks", [](Self& self) { return self->counts().engine_blocks; })
      .def_prop_ro("requested_blocks", [](Self& self) { return self->counts().requested_blocks; })
      .def_prop_ro("hit_blocks", [](Self& self) { return self->counts().hit_blocks; })
      .def_prop_ro("history_bytes", [](Self& self) { return self->history_bytes(); });
}

}  // namespace ucmd::bindings
