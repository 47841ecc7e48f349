#include "cuda/driver.h"

#include <dlfcn.h>

#include <string>
#include <thread>

#include "client/copier.h"
#include "common/spin.h"

namespace ucmd::cuda {
namespace {

using namespace std::chrono_literals;

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) throw CopyError(dlerror());
  auto find = [&]<typename Function>(Function& function, const char* name, bool needed = true) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (needed && function == nullptr) throw CopyError(std::string("the driver lacks ") + name);
  };
  Driver loaded;
  find(loaded.error_name, "cuGetErrorName");
  find(loaded.push_context, "cuCtxPushCurrent_v2");
  find(loaded.pop_context, "cuCtxPopCurrent_v2");
  find(loaded.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(loaded.stream_is_capturing, "cuStreamIsCapturing");
  find(loaded.synchronize_stream, "cuStreamSynchronize");
  find(loaded.create_event, "cuEventCreate");
  find(loaded.destroy_event, "cuEventDestroy_v2");
  find(loaded.record_event, "cuEventRecord");
  find(loaded.query_event, "cuEventQuery");
  find(loaded.wait_event, "cuStreamWaitEvent");
  find(loaded.copy, "cuMemcpyAsync");
  find(loaded.launch, "cuLaunchKernel");
  find(loaded.copy_batch, "cuMemcpyBatchAsync_v2", false);
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = load();
  return loaded;
}

void check(Result result, const char* call) {
  if (result == 0) return;
  const char* name = nullptr;
  driver().error_name(result, &name);
  throw CopyError(std::string(call) + ": " + (name ? name : std::to_string(result)));
}

ContextScope::ContextScope(Handle context) {
  check(driver().push_context(context), "cuCtxPushCurrent");
  driver().exchange_capture_mode(&capture_mode_);
}

ContextScope::~ContextScope() {
  Handle popped;
  driver().exchange_capture_mode(&capture_mode_);
  driver().pop_context(&popped);
}

// The driver's own wait would either spin on a core that the engine needs, or be deaf to a cancel.
bool await_briefly(Handle event) {
  const Time start = Clock::now();
  Spin spin(50us);
  for (Result result; (result = driver().query_event(event)) != 0;) {
    if (result != kNotReady) check(result, "cuEventQuery");
    if (Clock::now() - start > 1ms) return false;
    if (!spin.step()) std::this_thread::sleep_for(10us);
  }
  return true;
}

}  // namespace ucmd::cuda
