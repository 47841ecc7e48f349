#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>

namespace ucmd {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

inline Duration from_seconds(double seconds) {
  constexpr double kForever = 1e9;  // Anything longer would overflow the clock.
  return std::chrono::duration_cast<Duration>(
      std::chrono::duration<double>(std::clamp(seconds, 0.0, kForever)));
}

inline timespec to_timespec(Duration duration) {
  const int64_t nanoseconds = std::max<int64_t>(std::chrono::nanoseconds(duration).count(), 0);
  return {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

// Sleeps while `word` holds `expected`, for `longest` at most. The word may be in shared memory.
inline void futex_wait(const std::atomic<uint32_t>& word, uint32_t expected, Duration longest) {
  const timespec timeout = to_timespec(longest);
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0);
}

inline void futex_wake(const std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace ucmd
