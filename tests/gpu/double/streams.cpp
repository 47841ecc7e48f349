// Streams, events, copies and the kernel, which is the very source that a GPU runs.
#include <algorithm>
#include <cstring>
#include <thread>

#include "cuda/copy_kernel.h"
#include "machine.h"

namespace {

using Clock = std::chrono::steady_clock;

bool is_default(void* stream) { return uintptr_t(stream) <= 1; }

double microseconds_for(size_t bytes, const char* rate) {
  return bytes / 1e3 / machine().rates[rate];
}

const Allocation& allocation_at(Address address) {
  return *std::prev(machine().allocations.upper_bound(address))->second;
}

bool on_host(Address address) { return allocation_at(address).owner < 0; }

std::shared_ptr<Stream> stream_of(void* handle) {
  if (is_default(handle)) return current_context().default_stream;
  const auto found = machine().streams.find(handle);
  if (found == machine().streams.end()) violation(kInvalidHandle, "no such stream");
  if (found->second->context != &current_context()) {
    violation(kInvalidHandle, "a stream of another context");
  }
  return found->second;
}

Event& event_of(void* handle) {
  if (!machine().events.contains(handle)) violation(kInvalidHandle, "no such event");
  return *machine().events[handle];
}

void enqueue(void* handle, Work work) {
  const auto stream = stream_of(handle);
  if (is_default(handle)) {
    for (const auto& [_, other] : machine().streams) {
      if (other->blocking && other->context == stream->context)
        work.after.emplace_back(other, other->queued);
    }
  } else if (stream->blocking) {
    work.after.emplace_back(stream->context->default_stream,
                            stream->context->default_stream->queued);
  }
  stream->queue.push_back(std::move(work));
  ++stream->queued;
}

void run_next(Stream& stream) {
  for (const auto& [other, position] : stream.queue.front().after) {
    if (other->finished < position) return run_next(*other);
  }
  if (Clock::now() < stream.queue.front().not_before) return;
  if (stream.queue.front().uploads && machine().uploads_held) return;
  const Work work = std::move(stream.queue.front());
  stream.queue.pop_front();
  ++stream.finished;
  for (const auto& allocation : work.uses) {
    if (allocation->freed) violation(kIllegalAddress, "use after free");
  }
  if (work.run) stream.microseconds += work.run();
}

void enqueue_copies(const Address* to, const Address* from, const size_t* sizes, size_t count,
                    void* stream) {
  Work work;
  std::vector<std::tuple<char*, char*, size_t>> copies;
  double microseconds = count * machine().rates["dma_microseconds"];
  for (size_t i = count; i-- > 0;) {  // A batch has no order.
    copies.emplace_back(reach(to[i], sizes[i], work), reach(from[i], sizes[i], work), sizes[i]);
    work.uploads |= on_host(from[i]);
    microseconds += microseconds_for(sizes[i], "link_gb_per_s");
    ++machine().calls["dmas"];
    machine().calls["dma_bytes"] += sizes[i];
  }
  work.run = [copies, microseconds] {
    for (const auto& [target, source, bytes] : copies) std::memcpy(target, source, bytes);
    return microseconds;
  };
  enqueue(stream, std::move(work));
}

double run_kernel(ucmd::KernelArguments job, unsigned blocks, unsigned threads, Context* context) {
  context_stack.push_back(context);
  const std::shared_ptr<void> pop(nullptr, [](void*) { context_stack.pop_back(); });
  Work seen;
  const auto* first_run =
      reinterpret_cast<ucmd::Run*>(reach(job.runs, job.run_count * sizeof(ucmd::Run), seen));
  const auto* first_tile = reinterpret_cast<ucmd::Segment*>(
      reach(job.tiles, job.tile_count * sizeof(ucmd::Segment), seen));
  std::vector<ucmd::Run> runs(first_run, first_run + job.run_count);
  std::vector<ucmd::Segment> tiles(first_tile, first_tile + job.tile_count);

  // Check every address, then point the tables at the memory behind them.
  const unsigned word = job.alignment >= 16 ? 16 : job.alignment >= 4 ? 4 : 1;
  auto checked = [&](Address address, size_t bytes) {
    if ((address | bytes) % word != 0) violation(kIllegalAddress, "a misaligned access");
    return Address(reach(address, bytes, seen));
  };
  double microseconds = machine().rates["launch_microseconds"];
  for (ucmd::Segment& tile : tiles) {
    for (const ucmd::Run& run : runs) {
      if (run.offset >= tile.offset + tile.bytes || run.offset + run.bytes <= tile.offset) continue;
      checked(run.address + run.block_stride * tile.block_id, run.bytes);
    }
    const Address packed = tile.address;
    tile.address = checked(packed, tile.bytes);
    machine().calls[on_host(packed) ? "kernel_host_bytes" : "kernel_device_bytes"] += tile.bytes;
    microseconds +=
        microseconds_for(tile.bytes, on_host(packed) ? "kernel_link_gb_per_s" : "device_gb_per_s");
  }
  for (ucmd::Run& run : runs) run.address = checked(run.address, run.bytes);
  if (job.tile_count > 1 && is_broken("kernel_result")) --job.tile_count;
  job.runs = Address(runs.data());
  job.tiles = Address(tiles.data());
  for (unsigned block = blocks; block-- > 0;) {
    for (unsigned thread = 0; thread < threads; ++thread)
      ucmd::copy_tiles(job, block, blocks, thread);
  }
  return microseconds;
}

}  // namespace

DRIVER_CALL(cuStreamCreateWithPriority, (void** handle, unsigned flags, int), {
  const auto stream = std::make_shared<Stream>(Stream{&current_context(), (flags & 1) == 0});
  machine().streams[*handle = stream.get()] = stream;
})
DRIVER_CALL(cuStreamDestroy_v2, (void* handle), {
  if (!stream_of(handle)->queue.empty()) violation(kInvalidHandle, "work was never waited for");
  machine().streams.erase(handle);
})
DRIVER_CALL(cuStreamIsCapturing, (void* handle, int* status), {
  stream_of(handle);
  *status = 0;
})
DRIVER_CALL(cuStreamSynchronize, (void* handle), {
  forbid_during_capture();
  for (const auto stream = stream_of(handle); !stream->queue.empty();) {
    std::this_thread::sleep_until(stream->queue.front().not_before);
    run_next(*stream);
  }
})

DRIVER_CALL(cuEventCreate, (void** handle, unsigned flags), {
  auto event = std::make_unique<Event>(Event{&current_context(), (flags & 2) == 0});
  *handle = event.get();
  machine().events[*handle] = std::move(event);
})
DRIVER_CALL(cuEventDestroy_v2, (void* handle), {
  event_of(handle);
  machine().events.erase(handle);
})
DRIVER_CALL(cuEventRecord, (void* handle, void* stream), {
  Event& event = event_of(handle);
  if (event.context != &current_context()) violation(kInvalidHandle, "another context's event");
  event.stream = stream_of(stream);
  event.microseconds = std::make_shared<double>();
  enqueue(stream, {{}, [on = event.stream.get(), time = event.microseconds] {
                     *time = on->microseconds;
                     return 0.0;
                   }});
  event.position = event.stream->queued;
})
DRIVER_CALL(cuStreamWaitEvent, (void* stream, void* handle, unsigned), {
  const Event& event = event_of(handle);
  Work work;
  if (event.stream) work.after.emplace_back(event.stream, event.position);
  enqueue(stream, std::move(work));
})
DRIVER_CALL(cuEventElapsedTime_v2, (float* milliseconds, void* start, void* end), {
  for (const Event* event : {&event_of(start), &event_of(end)}) {
    if (!event->timing || !event->stream) violation(kInvalidHandle, "an event with no time");
    if (event->stream->finished < event->position) violation(kNotReady, "it has not happened");
  }
  *milliseconds = (*event_of(end).microseconds - *event_of(start).microseconds) / 1e3;
})
// Each query runs one piece of work, so a caller that stops asking too soon sees old bytes.
DRIVER_CALL(cuEventQuery, (void* handle), {
  forbid_during_capture();
  const Event& event = event_of(handle);
  if (!event.stream || event.stream->finished >= event.position) return;
  run_next(*event.stream);
  throw Failure{kNotReady};
})

DRIVER_CALL(cuMemcpyAsync, (Address to, Address from, size_t bytes, void* stream),
            { enqueue_copies(&to, &from, &bytes, 1, stream); })
DRIVER_CALL(cuMemcpyBatchAsync_v2,
            (Address * to, Address* from, size_t* sizes, size_t count, const int* attributes,
             size_t* starts, size_t attribute_count, void* stream),
            {
              if (count == 0 || attribute_count != 1 || starts[0] != 0 || attributes[0] != 1) {
                violation(kInvalidValue, "attributes that do not give stream order to every copy");
              }
              if (is_default(stream)) violation(kInvalidValue, "the default stream");
              if (is_broken("host_pointers")) violation(kIllegalAddress, "a host address");
              const size_t lost = is_broken("batch_result");
              enqueue_copies(to, from, sizes, count - lost, stream);
            })

DRIVER_CALL(cuMemsetD32Async, (Address to, unsigned value, size_t count, void* stream), {
  Work work;
  work.run = [words = reinterpret_cast<unsigned*>(reach(to, 4 * count, work)), value, count] {
    std::fill_n(words, count, value);
    return machine().rates["launch_microseconds"];
  };
  enqueue(stream, std::move(work));
})

DRIVER_CALL(cuModuleLoadData, (void** module, const char* image), {
  if (std::memcmp(image, "\177ELF", 4) != 0) violation(kInvalidImage, "not a cubin");
  machine().modules[*module = new char] = &current_context();
})
DRIVER_CALL(cuModuleUnload, (void* module), {
  if (machine().modules.erase(module) == 0) violation(kInvalidHandle, "no such module");
})
DRIVER_CALL(cuModuleGetFunction, (void** function, void* module, const char* name), {
  if (std::strcmp(name, "ucmd_copy") != 0) throw Failure{kNotFound};
  *function = module;
})
DRIVER_CALL(cuLaunchKernel,
            (void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
             unsigned, unsigned, void* stream, void** parameters, void**),
            {
              Context* context = &current_context();
              if (machine().modules[function] != context) violation(kInvalidHandle, "function");
              if (blocks == 0 || threads == 0 || threads > 1024) violation(kInvalidValue, "grid");
              const auto job = *static_cast<ucmd::KernelArguments*>(parameters[0]);
              const auto start = Clock::now() + std::chrono::minutes(is_broken("slow_kernel"));
              enqueue(stream,
                      {{}, [=] { return run_kernel(job, blocks, threads, context); }, start});
            })

// For the tests: a long kernel of the engine's.
DRIVER_CALL(doubleStall, (void* stream, int milliseconds),
            { enqueue(stream, {{}, {}, Clock::now() + std::chrono::milliseconds(milliseconds)}); })
