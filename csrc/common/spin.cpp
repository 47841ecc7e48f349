#include "common/spin.h"

#include <sched.h>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongYield = 500us;  // Under the shortest default time slice.
constexpr uint32_t kWaitsWithoutSpin = 1024;

thread_local uint32_t waits_without_spin = 0;

}  // namespace

Spin::Spin(Duration longest) {
  if (waits_without_spin > 0) {
    --waits_without_spin;
  } else {
    end_ = Clock::now() + longest;
  }
}

bool Spin::step() {
  const Time now = Clock::now();
  if (now >= end_) return false;
  sched_yield();
  if (Clock::now() - now > kLongYield) waits_without_spin = kWaitsWithoutSpin;
  return true;
}

}  // namespace ucmd
