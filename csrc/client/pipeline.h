#pragma once

#include <deque>

#include "client/group_ranges.h"
#include "client/load_hold.h"

namespace ucmd {

// Takes a transfer's blocks through grant, copy and commit, one batch per copier slot. While one
// batch is copied, the next is being granted.
//
// It runs in turns. Between two it has no grant, no copy under way and no routes, so the copier is
// free for other transfers.
//
// A layer-wise load is the exception. It takes all its grants first, so that it needs the daemon no
// more, and keeps them while each turn copies one layer of all its blocks.
class Pipeline {
 public:
  enum Turn {
    kEnded,
    kPaused,  // Its gate is shut, or it gave way.
    kParked,  // Its next block waits for a lower tier.
  };
  using GiveWay = std::function<bool()>;

  Pipeline(std::shared_ptr<Transfer> transfer, Copier& copier);

  const Transfer::Order& order() const { return order_; }
  Transfer& transfer() const { return *transfer_; }
  // Null for a store.
  const std::shared_ptr<LoadHold>& hold() const { return hold_; }
  // How many leading blocks a store has in place so far.
  size_t stored() const;
  // When the next turn is worth taking. Progress in the daemon brings it forward.
  Time due() const;

  // Takes a turn. After its first batch it asks `give_way`, if there is one, before each other.
  Turn advance(const GiveWay& give_way);
  // Returns false, with nothing copied, unless DRAM grants every block now. Then `advance` loads
  // it.
  bool begin_layers();
  // Takes a turn of a load that has begun so, and returns whether there is another.
  bool copy_layer();
  // The one that the next turn copies. It is past the last if the turn only waits for the GPU.
  uint32_t next_layer() const;

  // Call it once, after the last turn.
  Transfer::Result end();

 private:
  struct Flight {
    uint64_t grant;
    size_t slot;
    size_t begin;
    size_t count;
  };

  struct KeptGrant {
    uint64_t id;
    uint16_t group;
    GrantedBlocks blocks;
  };

  void follow(const Routes& routes);
  bool take_all_grants();
  void queue_layer();
  void end_layers(Op ending);
  // Goes on with the current range.
  Turn copy(const GiveWay& give_way);
  // Notes a kPending, and returns whether the transfer has any patience left.
  bool park(uint16_t progress);
  // Asks for a grant from `next_` on, and starts copying it.
  Verdict launch(uint16_t group, size_t end);
  // Asks for at most `wanted` blocks from `next_` on, from whichever namespace stored the first.
  Channel::Answer ask(uint16_t group, size_t wanted);
  bool choose_source(uint16_t group, const Hash& source);
  void begin_batch(uint16_t group);
  // Notes where the granted blocks are. Those in pools go straight into the batch.
  void place(uint16_t group, const Channel::Answer& answer, GrantedBlocks& blocks);
  // Waits for the oldest flight, ends its grant, and returns whether all its blocks are in place.
  bool land();
  void report_idle();
  // Returns false, and notes the fault, if the step throws.
  bool attempt(const std::function<void()>& step);

  std::shared_ptr<Transfer> transfer_;
  std::shared_ptr<const Transfer::Order> shared_order_;
  const Transfer::Order& order_;
  Copier& copier_;
  Session& session_;
  std::shared_ptr<LoadHold> hold_;
  Transfer::Result result_;
  std::optional<GroupRanges> ranges_;  // Made once the gate has opened.
  std::optional<GroupRange> range_;
  std::optional<bool> overwrites_itself_;
  Request request_;
  std::array<std::pair<Address, uint64_t>, kMaxPlaces> places_{};  // Start and size.
  Batch batch_;
  std::shared_ptr<const Gather> gather_;  // Of the latest request.
  GrantedBlocks granted_;
  // These three are for a layer-wise load.
  std::shared_ptr<const Routes> kept_routes_;
  std::vector<KeptGrant> kept_grants_;
  std::span<const LayerSpan> uncopied_;
  std::deque<Flight> flights_;
  size_t launched_ = 0;
  size_t launched_before_turn_ = 0;
  size_t last_granted_ = 0;
  size_t next_ = 0;
  size_t in_place_ = 0;
  bool reading_ahead_ = false;  // The load has met a block that is below DRAM.

  Time last_batch_;
  Time last_progress_;  // Of this transfer, or of the lower tiers.
  std::optional<Time> parked_at_;
  uint16_t progress_ = 0;  // As it was just before the last kPending.
};

}  // namespace ucmd
