#pragma once

#include <condition_variable>
#include <thread>

#include "client/transfer.h"

namespace ucmd {

// Keeps a load's blocks from eviction for as long as it is queued, parked or running. The hold of
// its lookup expires, and may belong to another process. Most loads end before they need one.
class LoadHold {
 public:
  explicit LoadHold(std::shared_ptr<const Transfer::Order> order) : order_(std::move(order)) {}

  // Takes the hold now, and returns the longest usable length. Throws Unanswered.
  size_t take();
  // Takes or renews the hold, if that is due.
  void refresh();
  void end();

  // A load that has met a lower tier stays kWaiting.
  enum Stage { kQueued, kCopying, kWaiting };
  std::atomic<Stage> stage = kQueued;

 private:
  size_t match();

  std::shared_ptr<const Transfer::Order> order_;
  std::mutex mutex_;
  Time refreshed_ = Clock::now();
  uint64_t id_ = 0;
  bool asked_ = false;
  bool ended_ = false;
};

// Refreshes holds on a thread of its own, since a queue's may be inside one copy for long.
class HoldKeeper {
 public:
  ~HoldKeeper() { close(); }

  void watch(std::weak_ptr<LoadHold> hold);
  void close();

 private:
  void loop();

  std::mutex mutex_;
  std::condition_variable woken_;
  std::vector<std::weak_ptr<LoadHold>> added_;
  bool asleep_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ucmd
