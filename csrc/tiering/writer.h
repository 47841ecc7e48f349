#pragma once

#include "policy/lists.h"
#include "tiering/locations.h"
#include "tiering/touches.h"

namespace ucmd {

// Where one queue has got to. Tickets only grow, so a flush can wait for a point among them.
struct Backlog {
  bool sweeping;
  uint64_t next_ticket;
  uint64_t settled_ticket;  // Every block before this one is written or given up.
  uint64_t blocks;          // Queued, or being written.
  uint64_t bytes;
  uint64_t dropped_blocks;
};

// Copies each whole block of DRAM to a drive and to every shared store, head first. The drives
// share one queue, and each store has its own.
//
// Being queued does not keep a block in DRAM. So a backend that falls behind costs engines nothing:
// DRAM evicts tails before heads as ever, and what it evicts is dropped from the queues and
// counted. The exception is that DRAM *keeps* a block for the drives: for a moment if it can, so
// that a burst is not lost, and until it is written if its store was durable.
class Writer {
 public:
  explicit Writer(Locations& locations);

  // Call when backends have come or gone.
  void follow_backends();

  // These take blocks of DRAM.
  void stored(std::span<const BlockId> blocks, bool durable, Time now);
  void fetched(BlockId block, Time now);
  // Offers hits again now and then, or else a store would evict the heads that this host uses most.
  void hit(std::span<const BlockId> blocks, Time now);
  void withdrawn(const Block& block);
  // Offers all of DRAM, a little at a time, to a backend that may have missed any of it.
  void sweep(BackendId backend) { queue_of(backend).sweep_at = 0; }

  // Whether a durable store should wait: before it takes pages, and when it has found none.
  bool overloaded() const;
  bool draining() { return drives_writable() && backlog(0).blocks > 0; }
  // Lets DRAM evict what it keeps only briefly. Returns whether there was any.
  bool give_way();
  Backlog backlog(BackendId backend);

  // Launches a job for each queue that can have one. Returns when to call again.
  Time advance(Time now);
  void land(const RunningJob& job, const Outcome& outcome, Time now);
  void touched(const RunningJob& job, Time now) { queue_of(job.backend).touches.landed(job, now); }

 private:
  struct Waiting {
    uint64_t ticket;
    uint64_t bytes;
    BlockId drive_block;  // Claimed, which keeps its ancestors on the drives.
  };
  struct Queue {
    BackendId store = kNowhere;  // The drives' queue has none.
    List list;
    Links links;
    HugeVector<Waiting> waiting;  // By block.
    Backlog backlog{};
    BlockId sweep_at = kNone;
    Touches touches;
  };
  enum Keeping : uint8_t { kBriefly, kUntilWritten };
  struct Kept {
    List list;
    uint64_t bytes = 0;
  };
  struct Notes {
    uint32_t offered_at = 0;  // To the stores, in seconds.
    Keeping keeping{};
    uint64_t kept_bytes = 0;
    Time kept_until{};
  };

  Queue& queue_of(BackendId backend);
  Notes& notes(BlockId block);
  bool is_wanted(const Queue& queue) const;
  bool drives_writable() const;
  bool needs_writing(const Queue& queue, BlockId block) const;
  void offer(Queue& queue, BlockId block, bool with_ancestors);
  void offer_to_stores(BlockId block, Time now);
  void push(Queue& queue, BlockId block);
  void pop(Queue& queue, BlockId block);
  void keep(BlockId block, Keeping keeping, Time now);
  void let_go(BlockId block);
  bool launch_to_store(Queue& queue, Time now);
  bool launch_to_drives(Time now);
  BackendId drive_with_room(BlockId block, uint64_t count, bool idle);
  uint64_t drive_pages(BlockId block) const;
  void add_to_drive(RunningJob& running, Job& job, BlockId block);
  void publish_on_drive(Move& move, int64_t bytes, uint64_t checksum);

  Locations& at_;
  Tier& dram_;
  std::vector<Queue> queues_;  // The drives', and then by store.
  std::array<Kept, 2> kept_;   // By Keeping.
  Links kept_links_;
  HugeVector<Notes> notes_;    // By block.
  size_t next_drive_ = 0;      // Among those that are present.
  std::vector<BlockId> path_;  // Scratch.
};

}  // namespace ucmd
