#include "daemon/idler.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSpin = 30us;
// Under the 200 us for which KVM polls before it gives an idle core away, and under the time for
// which a processor's deep idle states pay.
constexpr Duration kNap = 150us;
constexpr Duration kNapsLast = 2ms;

}  // namespace

Idler::Idler()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), timer_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) {
  watch(timer_.number(), false);
}

// Edge-triggered, so a doorbell is never read, and no client can make that read block.
void Idler::watch(int descriptor, bool is_doorbell) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.u32 = is_doorbell}};
  if (epoll_ctl(epoll_.number(), EPOLL_CTL_ADD, descriptor, &event) != 0) throw_errno("epoll_ctl");
}

void Idler::forget(int descriptor) {
  epoll_ctl(epoll_.number(), EPOLL_CTL_DEL, descriptor, nullptr);
}

void Idler::expect_more(Time now) {
  spin_ = Spin(kSpin);
  // Where other threads want the core, it does not go idle, and naps would only interrupt them.
  naps_end_ = spin_.is_skipped() ? Time() : now + kNapsLast;
}

void Idler::sleep_until(Time deadline) {
  const Time now = Clock::now();
  const Duration longest = now < naps_end_ ? kNap : 1h;
  // A time of zero would stop the timer.
  const itimerspec alarm{.it_value =
                             to_timespec(std::clamp<Duration>(deadline - now, 1ns, longest))};
  timerfd_settime(timer_.number(), 0, &alarm, nullptr);
  epoll_event events[64];
  const int count = epoll_wait(epoll_.number(), events, std::size(events), -1);
  auto is_doorbell = [](const epoll_event& event) { return event.data.u32 != 0; };
  if (std::any_of(events, events + std::max(count, 0), is_doorbell)) spin_ = Spin(kSpin);
}

}  // namespace ucmd
