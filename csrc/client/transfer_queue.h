#pragma once

#include <list>

#include "client/pipeline.h"
#include "client/precedence.h"

namespace ucmd {

// A thread that runs transfers through one copier, without the GIL. Loads and stores get a queue
// each, so that a request never waits behind a save.
//
// Transfers start in order. One that has to wait for a lower tier is parked, and later ones pass it
// as far as Precedence allows. From then on it copies one batch at a time while others are ready.
//
// An engine's forward pass waits for its layer-wise loads, so nothing else is copied while any is
// under way. They run together, lowest layer first, and park any ordinary load that is ahead of
// them.
class TransferQueue {
 public:
  // A transfer that needs its tensors no more.
  struct Ended {
    uint64_t ticket;
    Fault fault;
    std::string detail;
  };

  explicit TransferQueue(std::shared_ptr<Copier> copier);
  ~TransferQueue() { close(); }

  void submit(std::shared_ptr<Transfer> transfer, uint64_t ticket);
  // Those since the last call. A transfer that was not cancelled is here before it is done.
  std::vector<Ended> take_ended();
  // Finishes what was submitted, and lets go of the copier. Later transfers are cancelled.
  void close();

 private:
  struct Task {
    Task(std::shared_ptr<Transfer> transfer, uint64_t ticket, Copier& copier)
        : ticket(ticket), pipeline(std::move(transfer), copier) {}

    uint64_t ticket;
    Pipeline pipeline;
    std::vector<Precedence::Condition> conditions;
    std::shared_ptr<Precedence::Standing> standing;  // Only once it waits.
  };
  using Tasks = std::list<Task>;

  void loop();
  void offer_layers();
  void run_layer();
  void run_head();
  void run_waiting(Tasks::iterator task);
  static Time due(Task& task);
  bool has_other_work(const Task& running);
  void sleep();
  void finish(Task& task);

  std::shared_ptr<Copier> copier_;
  HoldKeeper holds_;

  // These four belong to the thread.
  Tasks head_;  // The one transfer that is next in order, or none.
  Tasks waiting_;
  Tasks layer_wise_;
  Precedence precedence_;

  std::atomic<size_t> queued_layer_wise_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  Tasks submitted_;
  std::vector<Ended> ended_;
  Session* sleeping_on_ = nullptr;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace ucmd
