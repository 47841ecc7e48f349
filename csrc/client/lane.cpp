#include "client/lane.h"

#include <pthread.h>

namespace ucmd {

Lane::Lane(std::shared_ptr<Copier> copier)
    : copier_(std::move(copier)), thread_([this] { loop(); }) {
  pthread_setname_np(thread_.native_handle(), "ucmd-lane");
}

void Lane::submit(std::shared_ptr<Transfer> transfer) {
  {
    const std::lock_guard lock(mutex_);
    if (closing_) return transfer->cancel();
    queue_.push_back(std::move(transfer));
  }
  changed_.notify_one();
}

void Lane::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closing_, true)) return;
  }
  changed_.notify_one();
  thread_.join();
  copier_.reset();
}

void Lane::loop() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto transfer = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    transfer->run(*copier_);
  }
}

}  // namespace ucmd
