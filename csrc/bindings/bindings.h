#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <memory>

#include "common/hash.h"

// ucmd/_native.pyi is the typed stub of this module.
namespace ucmd::bindings {

namespace nb = nanobind;

// Before 3.14, Python ends a thread that asks for the GIL during shutdown by unwinding it, which
// out of a destructor aborts the process. Such a thread is parked instead, as 3.14 does.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};
using WithoutGil = nb::call_guard<ReleasedGil>;

// Python's reference to an object that native threads share. A shared_ptr made by nanobind would
// instead take the GIL when such a thread drops it.
template <typename T>
struct Handle {
  std::shared_ptr<T> shared;
  T* operator->() const { return shared.get(); }
};

void bind_common(nb::module_& module);
void bind_server(nb::module_& module);
void bind_simulator(nb::module_& module);
void bind_client(nb::module_& module);
void bind_cuda(nb::module_& module);

inline std::span<const std::byte> view_of(const nb::bytes& bytes) {
  return {static_cast<const std::byte*>(bytes.data()), bytes.size()};
}

}  // namespace ucmd::bindings
