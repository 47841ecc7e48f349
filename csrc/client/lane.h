#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "client/transfer.h"

namespace ucmd {

// A thread that runs transfers in order through one copier, without the GIL. Loads and stores get
// a lane each, so that a request never waits behind a save.
class Lane {
 public:
  explicit Lane(std::shared_ptr<Copier> copier);
  ~Lane() { close(); }

  void submit(std::shared_ptr<Transfer> transfer);
  // Finishes what was submitted, and lets go of the copier. Later transfers are cancelled.
  void close();

 private:
  void loop();

  std::shared_ptr<Copier> copier_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Transfer>> queue_;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ucmd
