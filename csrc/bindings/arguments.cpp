#include "bindings/arguments.h"

#include <cstring>

namespace ucmd::bindings {
namespace {

template <typename... Values>
[[noreturn]] void fail(PyObject* type, const char* format, Values... values) {
  PyErr_Format(type, format, values...);
  throw nb::python_error();
}

}  // namespace

Hash key_from(nb::handle key) {
  if (!PyBytes_Check(key.ptr())) {
    fail(PyExc_TypeError, "a key must be bytes, not %s", Py_TYPE(key.ptr())->tp_name);
  }
  const size_t size = PyBytes_GET_SIZE(key.ptr());
  if (size < sizeof(Hash)) fail(PyExc_ValueError, "a key needs 16 bytes or more, not %zu", size);
  return hash_of_key({reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(key.ptr())), size});
}

std::vector<Hash> keys_from(nb::handle keys) {
  std::vector<Hash> hashes;
  if (PyBytes_Check(keys.ptr())) {
    const auto packed = view_of(nb::borrow<nb::bytes>(keys));
    hashes.resize(packed.size() / sizeof(Hash));
    if (!hashes.empty()) std::memcpy(hashes.data(), packed.data(), hashes.size() * sizeof(Hash));
  } else {
    const auto list = nb::cast<nb::list>(keys);
    hashes.reserve(list.size());
    for (const nb::handle key : list) hashes.push_back(key_from(key));
  }
  return hashes;
}

std::vector<uint32_t> block_ids_from(nb::handle ids, size_t keys, uint32_t blocks,
                                     size_t required_from) {
  const auto list = nb::cast<nb::list>(ids);
  if (list.size() != keys) {
    fail(PyExc_ValueError, "got %zu keys but %zu block ids; the lengths must be equal", keys,
         list.size());
  }
  std::vector<uint32_t> result;
  result.reserve(keys);
  for (const nb::handle id : list) {
    if (id.is_none() && result.size() < required_from) {
      result.push_back(kNoBlock);
      continue;
    }
    if (!PyIndex_Check(id.ptr())) {
      fail(PyExc_TypeError, "the block id at position %zu must be an integer, not %s",
           result.size(), Py_TYPE(id.ptr())->tp_name);
    }
    const Py_ssize_t value = PyNumber_AsSsize_t(id.ptr(), nullptr);
    if (value == -1 && PyErr_Occurred()) throw nb::python_error();
    if (value < 0 || value >= Py_ssize_t{blocks}) {
      fail(PyExc_ValueError, "block id %R is out of range: the tensors have %u blocks", id.ptr(),
           blocks);
    }
    result.push_back(value);
  }
  return result;
}

TaskLabel task_from(std::string_view task) {
  TaskLabel label{};
  if (task.size() > label.size()) {
    fail(PyExc_ValueError, "a task label has at most %zu bytes, not %zu", label.size(),
         task.size());
  }
  std::ranges::copy(task, label.begin());
  return label;
}

}  // namespace ucmd::bindings
