#include "client/transfer.h"

namespace ucmd {

bool Transfer::wait(Duration longest) {
  const Time deadline = Clock::now() + longest;
  for (uint32_t state; phase_of(state = state_.load()) < kCutShort;) {
    const Duration left = deadline - Clock::now();
    if (left <= Duration::zero()) return false;
    futex_wait(state_, state, left);
  }
  return true;
}

bool Transfer::advance(Phase from, Phase to) {
  uint32_t state = state_.load();
  while (phase_of(state) == from) {
    if (state_.compare_exchange_weak(state, state - from + to)) return true;
  }
  return false;
}

void Transfer::cancel() {
  cancelled_ = true;
  if (!advance(kIdle, kCutShort)) return;
  futex_wake(state_);
  layers_.forgo();
}

bool Transfer::begin_copy() {
  return !cancelled() && (advance(kIdle, kCopying) || phase_of(state_.load()) == kCopying);
}

void Transfer::report(size_t count, Phase phase) {
  const uint32_t next = std::min<size_t>(count, UINT32_MAX >> 2) << 2 | phase;
  uint32_t state = state_.load();
  while (phase_of(state) < kCutShort && !state_.compare_exchange_weak(state, next)) continue;
}

void Transfer::go_idle(size_t count) {
  report(count, kIdle);
  if (cancelled()) cancel();  // It may have come during the copy.
}

void Transfer::begin_layers(size_t count) {
  report(count, kCopying);
  layers_.reach(0);
}

void Transfer::finish(size_t count) {
  report(count, kFinished);
  futex_wake(state_);
}

}  // namespace ucmd
