#include "client/load_hold.h"

#include <pthread.h>

#include <system_error>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHoldTick = 10ms;
constexpr int kRenewalsPerLifetime = 4;
constexpr int kQueuedFraction = 8;  // Of the time between renewals: 0.16 s by default.
constexpr int kIdleTicks = 100;     // Before the keeper sleeps, and a load has to wake it.

}  // namespace

size_t LoadHold::take() {
  const std::lock_guard lock(mutex_);
  return match();
}

size_t LoadHold::match() {
  Session& session = *order_->session;
  const auto keys = std::span(order_->keys).first(std::min(order_->keys.size(), kMaxLookupKeys));
  asked_ = true;
  refreshed_ = Clock::now();
  Request request{.op = Op::kMatch, .flags = kUncounted};
  for (const auto& [group, floor] : order_->floors) {
    request.floored_groups.set(group);
    request.floor = std::max(request.floor, floor);  // A block that this passes over fails later.
  }
  const MatchResult found = session.match(*order_->binding->space, keys, request);
  if (const uint64_t earlier = std::exchange(id_, found.hold)) session.drop_hold(earlier);
  return found.longest;
}

void LoadHold::refresh() {
  const std::lock_guard lock(mutex_);
  Session& session = *order_->session;
  const Duration period = session.hold_lifetime() / kRenewalsPerLifetime;
  const Time now = Clock::now();
  // A hold costs as much as a small load, so one that may yet end soon does without at first.
  const Duration delay = asked_ || stage == kCopying ? period
                         : stage == kQueued          ? period / kQueuedFraction
                                                     : Duration::zero();
  if (ended_ || now - refreshed_ < delay) return;
  refreshed_ = now;
  try {
    if (id_ == 0 || !session.renew(id_)) match();
  } catch (const Unanswered&) {
    // The load reports the fault, if it meets it too.
  }
}

void LoadHold::end() {
  const std::lock_guard lock(mutex_);
  ended_ = true;
  if (id_ != 0) order_->session->drop_hold(std::exchange(id_, 0));
}

void HoldKeeper::watch(std::weak_ptr<LoadHold> hold) {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) {
    try {
      thread_ = std::thread([this] { loop(); });
    } catch (const std::system_error&) {
      return;  // The process is at its thread limit, so the load has only its lookup's hold.
    }
    pthread_setname_np(thread_.native_handle(), "ucmd-holds");
  }
  added_.push_back(std::move(hold));
  if (std::exchange(asleep_, false)) woken_.notify_one();
}

void HoldKeeper::close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  woken_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void HoldKeeper::loop() {
  std::vector<std::weak_ptr<LoadHold>> holds;
  for (int idle_ticks = 0;;) {
    {
      std::unique_lock lock(mutex_);
      asleep_ = idle_ticks >= kIdleTicks && added_.empty();
      woken_.wait(lock, [&] { return closing_ || !asleep_; });
      if (woken_.wait_for(lock, kHoldTick, [&] { return closing_; })) return;
      holds.insert(holds.end(), added_.begin(), added_.end());
      added_.clear();
    }
    idle_ticks = holds.empty() ? idle_ticks + 1 : 0;
    std::erase_if(holds, [](const auto& each) {
      const auto hold = each.lock();
      if (hold) hold->refresh();
      return !hold;
    });
  }
}

}  // namespace ucmd
