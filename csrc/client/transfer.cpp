#include "client/transfer.h"

#include "client/pipeline.h"

namespace ucmd {
namespace {

using Order = Transfer::Order;

size_t store_groups(const Order& order, Pipeline& pipeline) {
  size_t count = order.keys.size();
  for (size_t group = 0; group < order.block_ids.size(); ++group) {
    if (!order.binding->layouts[group]) continue;
    const auto& ids = order.block_ids[group];
    for (size_t begin = 0, end; begin < count; begin = end + 1) {
      end = std::find(ids.begin() + begin, ids.begin() + count, kNoBlock) - ids.begin();
      if (const size_t reached = pipeline.copy(group, begin, end); reached < end) count = reached;
    }
  }
  return count;
}

size_t load_full_groups(const Order& order, Pipeline& pipeline) {
  size_t count = order.keys.size();
  for (size_t group = 0; group < order.block_ids.size(); ++group) {
    if (order.binding->layouts[group]) count = pipeline.copy(group, 0, count);
  }
  return count;
}

// Loads, for the longest usable length, the window of each group that ends there. No shorter
// length would have its own windows loaded, so it is that length or nothing.
size_t load_windows(const Order& order, Pipeline& pipeline) {
  const NamespaceSpec& space = *order.binding->space;
  const MatchResult match = order.session->match(space, order.keys, kUncounted);
  size_t count = match.longest;
  for (size_t group = 0; group < order.block_ids.size() && count > 0; ++group) {
    if (!order.binding->layouts[group]) continue;
    const size_t window = space.groups[group].window;
    const size_t begin = window == 0 ? 0 : count - std::min(window, count);
    const auto ids = std::span(order.block_ids[group]).subspan(begin, count - begin);
    if (std::ranges::count(ids, kNoBlock) > 0 || pipeline.copy(group, begin, count) < count) {
      count = 0;
    }
  }
  if (match.hold != 0) order.session->drop_hold(match.hold);
  return count;
}

Transfer::Result carry_out(const Order& order, const Transfer& transfer, Copier& copier) {
  Transfer::Result result;
  try {
    while (!copier.passed(order.gate)) {
      if (transfer.cancelled()) return result;
    }
    const auto routes = order.session->routes();
    if (!routes) throw Unanswered{Fault::kDetached};
    Pipeline pipeline(order, transfer, *routes, copier, result);
    result.count = order.storing                      ? store_groups(order, pipeline)
                   : order.binding->space->windowed() ? load_windows(order, pipeline)
                                                      : load_full_groups(order, pipeline);
  } catch (const Unanswered& unanswered) {
    result.fault = unanswered.fault;
  } catch (const CopyError& error) {
    result = {0, Fault::kCopy, error.what()};
  }
  return result;
}

}  // namespace

bool Transfer::wait(Duration longest) {
  const Time deadline = Clock::now() + longest;
  for (uint32_t state; (state = state_.load()) != kDone;) {
    const Duration left = deadline - Clock::now();
    if (left <= Duration::zero()) return false;
    futex_wait(state_, state, left);
  }
  return true;
}

void Transfer::cancel() {
  cancelled_ = true;
  if (uint32_t queued = kQueued; state_.compare_exchange_strong(queued, kDone)) futex_wake(state_);
}

void Transfer::run(Copier& copier) {
  const Order order = std::move(order_);
  uint32_t queued = kQueued;
  const bool running = state_.compare_exchange_strong(queued, kRunning);
  if (running) result_ = carry_out(order, *this, copier);
  copier.retire(order.gate);
  state_ = kDone;
  futex_wake(state_);
}

}  // namespace ucmd
