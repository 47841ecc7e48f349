#pragma once

// A strict stand-in for libcuda.so.1, for machines with no GPU. Its rules are those of the CUDA
// driver API's documentation, with undefined behaviour turned into a *violation*: a line in the
// file that CUDA_DOUBLE_VIOLATIONS names, which fails the test.
//
// It has 8 devices, which CUDA_VISIBLE_DEVICES renumbers. The first four are peers of each other.
// Device addresses fault if the host touches them, and queued work runs only when it is waited on.

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

using Result = int;
using Address = unsigned long long;

constexpr Result kInvalidValue = 1, kOutOfMemory = 2, kNotInitialized = 3, kInvalidDevice = 101,
                 kInvalidImage = 200, kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500,
                 kNotReady = 600, kIllegalAddress = 700, kAlreadyRegistered = 712,
                 kCaptureUnsupported = 900, kUnknown = 999;

struct Failure {
  Result result;
};

struct Context {
  int device;  // Physical.
  int references = 0;
};

struct Allocation {
  enum Kind { kDevice, kPinned, kRegistered, kMapped } kind;
  size_t bytes;
  char* backing;
  int owner;             // The physical device that the memory is on, or -1 for the host.
  std::set<int> access;  // The physical devices that may touch it.
  bool freed = false;
};

struct Work {
  std::vector<std::shared_ptr<Allocation>> uses;
  std::function<void()> run;
  std::chrono::steady_clock::time_point not_before{};
};

struct Stream {
  Context* context;
  std::deque<Work> queue{};
  uint64_t queued = 0;
  uint64_t finished = 0;
};

struct Event {
  Context* context;
  std::shared_ptr<Stream> stream{};
  uint64_t position = 0;
};

struct Machine {
  std::recursive_mutex mutex;
  bool initialized = false;
  bool capturing = false;
  std::vector<Context> contexts;  // By ordinal.
  std::map<Address, std::shared_ptr<Allocation>> allocations;
  std::map<void*, std::shared_ptr<Stream>> streams;
  std::map<void*, std::unique_ptr<Event>> events;
  std::map<void*, Context*> modules;
  std::map<std::string, long> calls;
  std::map<std::string, long> failing_after;  // Calls that succeed before the rest fail.
};

Machine& machine();
extern thread_local std::vector<Context*> context_stack;
extern thread_local int capture_mode;

[[noreturn]] void violation(Result result, const std::string& what);
bool is_broken(const std::string& name);
bool are_peers(int device, int other);
Context& context_of(int ordinal);
Context& current_context();
// For the calls that are not allowed while another thread captures a graph.
void forbid_during_capture();
// Where a range really is. It must lie in one allocation that the current device may touch.
char* reach(Address address, size_t bytes, Work& work);

// Runs the body of one driver call.
Result driver_call(const char* name, const std::function<void()>& body);
#define DRIVER_CALL(name, parameters, ...) \
  extern "C" Result name parameters { return driver_call(#name, [&] __VA_ARGS__); }
