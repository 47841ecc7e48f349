#pragma once

// The few calls of the CUDA driver that a transfer makes. They are found at run time, so the
// package needs no CUDA to build. Everything that happens once is done in Python.

#include <cstddef>
#include <cstdint>

#include "client/addressing.h"

namespace ucmd::cuda {

using Result = int;
using Handle = uintptr_t;  // A context, stream, event or function.

constexpr Result kNotReady = 600;
constexpr unsigned kEventDisableTiming = 2;

struct CopyAttributes {
  int source_access_order = 1;  // In stream order.
  int location_hints[4] = {};
  unsigned flags = 1;  // Prefer to overlap with compute.
};

struct Driver {
  Result (*error_name)(Result, const char**);
  Result (*push_context)(Handle);
  Result (*pop_context)(Handle*);
  Result (*exchange_capture_mode)(int*);
  Result (*stream_is_capturing)(Handle, int*);
  Result (*synchronize_stream)(Handle);
  Result (*create_event)(Handle*, unsigned);
  Result (*destroy_event)(Handle);
  Result (*record_event)(Handle, Handle);
  Result (*query_event)(Handle);
  Result (*wait_event)(Handle, Handle, unsigned);
  Result (*copy)(Address, Address, size_t, Handle);
  Result (*launch)(Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                   Handle, void**, void**);
  // Null before CUDA 13.
  Result (*copy_batch)(Address*, Address*, size_t*, size_t, CopyAttributes*, size_t*, size_t,
                       Handle);
};

// Both throw CopyError.
const Driver& driver();
void check(Result result, const char* call);

// Makes a context current. It also relaxes this thread's capture mode, or else our calls would
// break a CUDA graph that the engine is capturing on another thread.
class ContextScope {
 public:
  explicit ContextScope(Handle context);
  ContextScope(const ContextScope&) = delete;
  ~ContextScope();

 private:
  int capture_mode_ = 2;  // Relaxed; then the mode to restore.
};

// Waits for an event for about a millisecond, and says whether it has happened.
bool await_briefly(Handle event);

}  // namespace ucmd::cuda
