#include "client/transfer_queue.h"

#include <pthread.h>

namespace ucmd {

TransferQueue::TransferQueue(std::shared_ptr<Copier> copier)
    : copier_(std::move(copier)), thread_([this] { loop(); }) {
  pthread_setname_np(thread_.native_handle(), "ucmd-transfers");
}

void TransferQueue::submit(std::shared_ptr<Transfer> transfer, uint64_t ticket) {
  {
    const std::lock_guard lock(mutex_);
    if (closing_) {
      ended_.push_back({ticket, Fault::kNone});
      return transfer->cancel();
    }
    const Task& task = submitted_.emplace_back(std::move(transfer), ticket, *copier_);
    queued_layer_wise_ += task.pipeline.order().layer_wise;
    if (task.pipeline.hold()) holds_.watch(task.pipeline.hold());
    if (sleeping_on_) std::exchange(sleeping_on_, nullptr)->interrupt_sleep();
  }
  changed_.notify_one();
}

std::vector<TransferQueue::Ended> TransferQueue::take_ended() {
  const std::lock_guard lock(mutex_);
  return std::exchange(ended_, {});
}

void TransferQueue::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closing_, true)) return;
  }
  changed_.notify_one();
  thread_.join();
  holds_.close();
  copier_.reset();
}

// The next transfer in order and one of those that wait take turns, so neither kind starves.
void TransferQueue::loop() {
  while (true) {
    if (head_.empty()) {
      std::unique_lock lock(mutex_);
      auto idle = [&] { return submitted_.empty() && waiting_.empty() && layer_wise_.empty(); };
      changed_.wait(lock, [&] { return closing_ || !idle(); });
      if (idle()) return;
      if (!submitted_.empty()) {
        head_.splice(head_.end(), submitted_, submitted_.begin());
        queued_layer_wise_ -= head_.front().pipeline.order().layer_wise;
      }
    }
    auto undecided = [&] { return head_.front().pipeline.transfer().layers().undecided(); };
    if (!head_.empty() && undecided()) offer_layers();
    if (queued_layer_wise_ > 0 && (head_.empty() || !undecided())) {
      if (!head_.empty()) run_head();
      continue;
    }
    if (!layer_wise_.empty()) {
      run_layer();
      continue;
    }
    if (!head_.empty()) run_head();
    if (waiting_.empty()) continue;
    const Time now = Clock::now();
    const auto ready = std::ranges::find_if(waiting_, [&](Task& task) { return due(task) <= now; });
    if (ready != waiting_.end()) {
      run_waiting(ready);
    } else if (head_.empty()) {
      sleep();
    }
  }
}

void TransferQueue::offer_layers() {
  Pipeline& pipeline = head_.front().pipeline;
  // With one binding, two loads into the same blocks still write each layer in their order.
  if (!layer_wise_.empty() &&
      layer_wise_.front().pipeline.order().binding != pipeline.order().binding) {
    return;
  }
  if (precedence_.conditions_for(pipeline.order()).empty() && pipeline.begin_layers()) {
    layer_wise_.splice(layer_wise_.end(), head_);
  } else {
    pipeline.transfer().layers().forgo();
  }
}

void TransferQueue::run_layer() {
  const auto task = std::ranges::min_element(
      layer_wise_, {}, [](const Task& each) { return each.pipeline.next_layer(); });
  if (task->pipeline.copy_layer()) return;
  finish(*task);
  layer_wise_.erase(task);
}

void TransferQueue::run_head() {
  Task& task = head_.front();
  const bool cancelled = task.pipeline.transfer().done();
  if (!cancelled) task.conditions = precedence_.conditions_for(task.pipeline.order());
  auto gives_way = [&] { return !cancelled && queued_layer_wise_ > 0; };
  const bool runs = task.conditions.empty() && !gives_way();
  const Pipeline::Turn turn = runs ? task.pipeline.advance(gives_way) : Pipeline::kParked;
  if (turn == Pipeline::kEnded) {
    finish(task);
    head_.clear();
  } else if (turn == Pipeline::kParked || gives_way()) {
    task.standing = precedence_.add(task.pipeline.order());
    task.standing->in_place = task.pipeline.stored();
    waiting_.splice(waiting_.end(), head_);
  }
}

void TransferQueue::run_waiting(Tasks::iterator task) {
  if (task->pipeline.advance([&] { return has_other_work(*task); }) == Pipeline::kEnded) {
    precedence_.remove(task->pipeline.order(), *task->standing);
    finish(*task);
    waiting_.erase(task);
  } else {
    task->standing->in_place = task->pipeline.stored();
    waiting_.splice(waiting_.end(), waiting_, task);
  }
}

// Even a cancelled transfer waits for its conditions, since those that follow it count on them.
Time TransferQueue::due(Task& task) {
  while (!task.conditions.empty() && task.conditions.back().met()) task.conditions.pop_back();
  return task.conditions.empty() ? task.pipeline.due() : Time::max();
}

bool TransferQueue::has_other_work(const Task& running) {
  const Time now = Clock::now();
  auto ready = [&](Task& task) { return &task != &running && due(task) <= now; };
  if (!head_.empty() || std::ranges::any_of(waiting_, ready)) return true;
  const std::lock_guard lock(mutex_);
  return !submitted_.empty();
}

// Until a waiting transfer is due, the daemon announces progress, or a transfer is submitted. The
// transfers of any other session have lost their daemon, and end when they are next due.
void TransferQueue::sleep() {
  Session& session = *waiting_.back().pipeline.order().session;
  const uint32_t mark = session.sleep_mark();
  Time until = Time::max();
  for (Task& task : waiting_) until = std::min(until, due(task));
  {
    const std::lock_guard lock(mutex_);
    if (!submitted_.empty()) return;
    sleeping_on_ = &session;
  }
  session.sleep(mark, until - Clock::now());
  const std::lock_guard lock(mutex_);
  sleeping_on_ = nullptr;
}

void TransferQueue::finish(Task& task) {
  Transfer& transfer = task.pipeline.transfer();
  Transfer::Result result = task.pipeline.end();
  {
    const std::lock_guard lock(mutex_);
    ended_.push_back({task.ticket, transfer.done() ? Fault::kNone : result.fault, result.detail});
  }
  transfer.finish(result.count);
}

}  // namespace ucmd
