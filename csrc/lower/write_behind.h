#pragma once

#include <deque>

#include "lower/catalog.h"

namespace ucmd {

// Where the writing has got to. All of it only grows, so a flush can wait for a point in it.
struct Backlog {
  uint64_t sweeps_due;
  uint64_t sweeps_done;
  uint64_t blocks_queued;
  uint64_t blocks_settled;  // Every block before this one is written, given up or overdue.
  uint64_t bytes;
  bool writable;
};

// Copies each whole block of DRAM to the lower tier, head first.
//
// A queued block is claimed, so DRAM keeps it until it is safe. Stores wait while half of DRAM is
// queued. A block that could not be queued is left for a *sweep*, which goes through all of DRAM
// when there is time.
class WriteBehind {
 public:
  WriteBehind(Tier& dram, Volumes& volumes, Catalog& catalog, Namespaces& namespaces)
      : dram_(dram),
        volumes_(volumes),
        lower_(volumes.tier()),
        catalog_(catalog),
        namespaces_(namespaces) {}

  // Queues a block of DRAM if the lower tier lacks it, after any ancestors that it lacks too.
  void offer(BlockId block);
  void sweep_later() { sweep_wanted_ = true; }
  bool busy() const { return moving_bytes() > 0 && writable(); }
  bool overloaded() const { return moving_bytes() >= dram_.capacity_bytes() / 2 && writable(); }
  Backlog backlog() const;
  uint64_t skipped_blocks() const { return skipped_; }

  // Launches a job if it can. Returns when to call again.
  Time advance(Time now);
  void land(const Flight& flight, const Outcome& outcome);

 private:
  struct Waiting {
    BlockId dram_block;  // Both are claimed.
    BlockId lower_block;
    uint64_t bytes;
    uint64_t lower_pages;
  };

  // What is stuck on a hung volume must not hold up the others.
  uint64_t moving_bytes() const { return bytes_ - volumes_.overdue_bytes(kWriting); }
  bool writable() const;
  bool needs_writing(BlockId block) const;
  void enqueue(BlockId block);
  void pop(bool launched);
  bool sweep_step();
  bool launch(Time now);
  std::optional<size_t> volume_with_room(uint64_t pages, bool idle) const;
  bool add_block(Flight& flight, const Waiting& waiting);

  Tier& dram_;
  Volumes& volumes_;
  Tier& lower_;
  Catalog& catalog_;
  Namespaces& namespaces_;
  std::deque<Waiting> queue_;
  std::vector<bool> queued_;  // By block of DRAM, until its job has landed.
  uint64_t bytes_ = 0;        // Of those blocks.
  uint64_t popped_ = 0;
  uint64_t skipped_ = 0;
  size_t next_volume_ = 0;
  bool sweep_wanted_ = false;
  BlockId sweep_at_ = kNone;
  uint64_t sweeps_done_ = 0;
  std::vector<BlockId> path_;  // Scratch.
};

}  // namespace ucmd
