#pragma once

#include <functional>
#include <mutex>

#include "common/memory.h"
#include "common/waiting.h"
#include "ipc/protocol.h"

namespace ucmd {

// Why a call gave less than the cache may hold.
enum class Fault : uint8_t { kNone, kDetached, kTimeout, kCopy };

struct Unanswered {
  Fault fault;
  bool sent = false;  // The daemon may yet act on the request.
};

// Called, perhaps more than once, before a thread goes to sleep. Python keeps the GIL until then,
// because getting it back from a busy thread takes far longer than a lookup.
using BeforeSleep = std::function<void()>;

// The client's end of an attachment's rings. Any thread may use it, and no call outlasts the
// timeout by more than its wait for another thread's call.
//
// After a timeout the channel is *stalled*: calls fail at once until the late reply arrives.
class Channel {
 public:
  struct Answer {
    Reply reply;
    std::vector<std::byte> body;
  };

  Channel(int rings_descriptor, int doorbell_descriptor, Duration timeout);

  Duration timeout() const { return timeout_; }
  bool has_stores() const { return shared_.has_stores.load(); }
  ArenaSize arena() const { return shared_.arena.load(); }
  bool hung_up() const { return shared_.hung_up.load() != 0; }
  void hang_up();
  Duration hold_lifetime() const {
    return std::chrono::milliseconds(shared_.hold_milliseconds.load());
  }
  std::atomic<uint32_t>& progress() const { return shared_.progress; }

  // Every message does this. Done ahead of one, the daemon wakes while the message is being made.
  void wake_daemon();
  // Holds the channel for a series of calls.
  std::unique_lock<std::mutex> lock(const BeforeSleep& before_sleep);
  std::unique_lock<std::mutex> try_lock() { return {mutex_, std::try_to_lock}; }
  // These two need the lock. `call` throws Unanswered.
  Answer call(const Request& request, std::span<const std::byte> body,
              const BeforeSleep& before_sleep);
  // Returns whether it was sent.
  bool post(Request request);

 private:
  bool push(std::span<const std::byte> header, std::span<const std::byte> body, size_t spare);
  void await_reply(const BeforeSleep& before_sleep);

  Mapping mapping_;
  SharedRings& shared_;
  Descriptor doorbell_;
  Duration timeout_;
  std::mutex mutex_;
  RingWriter requests_;
  RingReader replies_;
  bool reply_due_ = false;
  std::vector<std::byte> message_;
};

}  // namespace ucmd
