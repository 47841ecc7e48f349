#pragma once

#include "policy/heaps.h"
#include "policy/lists.h"
#include "policy/reuse_model.h"

namespace ucmd {

using RunId = uint32_t;

// Consecutive blocks of one request that have the same traits, and so share one forecast.
//
// A block belongs to the run of its latest request, whether it is resident or not. A run trains the
// model as it leaves each bin of age. It ends when all its blocks have been requested again, or
// when none is resident and the history has no room for it.
struct BlockRun {
  Traits traits;
  uint8_t bin = 0;
  uint8_t generation = 0;  // Tells a ghost of this run from a ghost of an earlier one in its slot.
  bool ends_prompt : 1 = false;   // A request that takes all of it continues its conversation.
  bool awaits_store : 1 = false;  // A request made it, so a store of its blocks is that request's.
  bool forked : 1 = false;        // Becomes `passed_over` with the next bin.
  uint32_t born = 0;
  uint32_t blocks = 0;   // How many it ever had.
  uint32_t waiting = 0;  // How many it has.
  uint32_t reused = 0;   // How many were requested again during this bin.
  uint32_t resident = 0;
  float block_bytes = 1;
  float position_bytes = 1;
  float worth = 0;  // While it has resident blocks: as of its last change of bin or of traits.
  List leaves;      // Its evictable blocks, and some that were.
};

// Keeps the runs and the clock. It ages the runs, trains the model on them and ranks them.
class Runs {
 public:
  explicit Runs(uint64_t history_bytes) { set_cap(history_bytes); }
  void set_cap(uint64_t history_bytes) { max_absent_count_ = history_bytes / kBytesPerRun; }

  // References last until the next `add`.
  BlockRun& operator[](RunId id) { return runs_[id]; }
  uint32_t age(RunId id) const { return clock_ - runs_[id].born; }
  uint64_t history_bytes() const { return absent_count_ * kBytesPerRun; }

  // What a ghost keeps to find its run, which gives kNone once the run has ended.
  uint32_t ticket_of(RunId id) const { return id << 8 | runs_[id].generation; }
  RunId redeem(uint32_t ticket) const;

  // Counts one request.
  void tick();
  // Ends runs with no resident block, oldest first, until the rest have at most this many blocks.
  void trim(uint64_t max_ghosts);
  RunId add(const Traits& traits, float block_bytes, float position_bytes);
  void add_blocks(RunId id, uint32_t count);
  void remove_blocks(RunId id, uint32_t count, bool reused);
  void add_resident(RunId id, int32_t count);

  // Calls `visit(id)` for each run of the request that made this one.
  template <typename Visit>
  void for_each_sibling(RunId id, Visit visit) {
    auto is_sibling = [&](RunId other) { return other != kNone && age(other) == age(id); };
    size_t steps = kMaxSiblings;
    RunId next = id;
    while (--steps > 0 && is_sibling(by_age_.before(next))) next = by_age_.before(next);
    for (steps = 2 * kMaxSiblings; steps > 0 && is_sibling(next); --steps) {
      visit(std::exchange(next, by_age_.after(next)));
    }
  }

  // Expected hits for each byte and request of residence.
  float worth(RunId id) const;
  // Call when a run's traits have changed.
  void revalue(RunId id);
  uint64_t resident_bytes(RunId id) const {
    return runs_[id].resident * static_cast<uint64_t>(runs_[id].block_bytes);
  }
  // The resident blocks that have shown their use, and are worth more than this.
  uint64_t reused_bytes_above(float worth) const;
  bool is_reused_above(RunId id, float worth) const;

  // The ranking has the runs that have leaves, by their worth.
  void rank(RunId id);
  void unrank(RunId id) { ranking_.erase(0, id); }
  bool ranked(RunId id) const { return ranking_.contains(id); }
  RunId lowest() const { return ranking_.top(0); }

  static constexpr size_t kMaxSiblings = 16;

 private:
  static constexpr size_t kBytesPerRun = sizeof(BlockRun) + 20;  // With links and a heap place.

  void train(const BlockRun& run, float elapsed_share);
  void tally(RunId id, int64_t blocks);
  void leave_bin(RunId id);
  void end(RunId id);

  ReuseModel model_;
  HugeVector<BlockRun> runs_;
  List free_;
  uint32_t clock_ = 0;
  Links by_age_;
  std::array<List, kAgeBins> bins_;  // Oldest first.
  Links by_absence_;
  List absent_;  // The runs with no resident block, which are the history.
  uint64_t absent_count_ = 0;
  uint64_t absent_blocks_ = 0;
  uint64_t max_absent_count_;
  Heaps ranking_{1};
  std::vector<uint64_t> reused_bytes_;  // By grade of worth.
};

}  // namespace ucmd
