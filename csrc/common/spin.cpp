#include "common/spin.h"

#include <sched.h>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongYield = 500us;  // Under the shortest default time slice.
constexpr uint32_t kWaitsWithoutYield = 1024;

thread_local uint32_t waits_without_yield = 0;

}  // namespace

Spin::Spin(Duration longest)
    : yields_(waits_without_yield == 0), end_(Clock::now() + (yields_ ? longest : longest / 4)) {
  if (!yields_) --waits_without_yield;
}

bool Spin::step() {
  const Time now = Clock::now();
  if (now >= end_) return false;
  if (yields_) {
    sched_yield();
    if (Clock::now() - now > kLongYield) waits_without_yield = kWaitsWithoutYield;
  }
  return true;
}

}  // namespace ucmd
