#pragma once

#include <time.h>

#include "common/waiting.h"

namespace ucmd {

// Set by a thread that clients wait for. Slow work on memory is then left to other threads.
inline thread_local bool this_thread_must_not_pause = false;

// Finds the longest turn of a thread's loop, in the CPU time of that thread.
//
// Reading that clock is a system call, so short turns share a reading, and the result may be too
// high by `kInterval`.
class PauseMeter {
 public:
  // Call between turns. A turn for which nobody could have waited does not count.
  void turn_ended(Time now, bool counts) {
    if (now - read_at_ < kInterval) return;
    read(counts);
    read_at_ = now;
  }
  // Call these around a sleep, so that the request that ends it waits for no reading.
  void read(bool counts) {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    const Duration used =
        std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    if (counts) longest_ = std::max(longest_, used - used_);
    used_ = used;
  }
  void woke(Time now) { read_at_ = now; }
  Duration longest() const { return longest_; }

 private:
  static constexpr std::chrono::microseconds kInterval{200};

  Time read_at_{};
  Duration used_{};
  Duration longest_{};
};

}  // namespace ucmd
