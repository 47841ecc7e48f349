#pragma once

#include "common/memory.h"
#include "common/spin.h"

namespace ucmd {

// How the ring thread waits for work.
//
// A request is often followed by another, and waking a core that has been idle for long takes
// several times as long as a lookup. So the thread spins for a moment, then takes short naps, which
// keep its core in a shallow idle state, and only then sleeps.
class Idler {
 public:
  Idler();

  // A write to the eventfd ends a sleep. A client rings its doorbell just ahead of a request.
  void watch(int descriptor, bool is_doorbell);
  void forget(int descriptor);

  void expect_more(Time now);
  // Returns false, at once, when it is time to sleep.
  bool spin() { return spin_.step(); }
  // It may return early.
  void sleep_until(Time deadline);

 private:
  Descriptor epoll_;
  Descriptor timer_;
  Spin spin_{Duration::zero()};
  Time naps_end_{};
};

}  // namespace ucmd
