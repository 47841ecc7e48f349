#pragma once

#include <map>
#include <optional>

#include "client/copier.h"
#include "client/layers.h"
#include "client/session.h"

namespace ucmd {

constexpr uint32_t kNoBlock = UINT32_MAX;  // A windowed group may have none for some keys.

// An engine's tensors, as one shard of a namespace.
struct Binding {
  std::shared_ptr<const NamespaceSpec> space;
  uint16_t shard;
  std::vector<std::shared_ptr<const Layout>> layouts;  // Per group; null if the shard lacks it.
  std::vector<LayerSpan> layers{};                     // By layer, and then by group.
};

// One load or store. It is *idle* while it is queued, is parked or waits for the daemon, and
// *copying* in between. Cancelling it ends it as soon as it is idle. Once it is done, nothing
// touches the tensors for it, and its count is fixed.
class Transfer {
 public:
  struct Order {
    bool storing = false;
    std::shared_ptr<Session> session;
    std::shared_ptr<const Binding> binding;
    std::vector<Hash> keys;
    std::vector<std::vector<uint32_t>> block_ids;  // Per group and key.
    std::map<uint16_t, uint32_t> floors;  // A load leaves out a group's blocks before its floor.
    std::optional<Hash> parent;
    TaskLabel task{};
    uint32_t decoded = 0;  // How many of the last keys are decode output.
    bool essential = false;
    bool durable = false;
    bool handoff = false;
    bool layer_wise = false;
    uint64_t salt = 0;
    Gate gate = 0;
  };
  struct Result {
    size_t count = 0;
    Fault fault = Fault::kNone;
    std::string detail;
  };

  explicit Transfer(Order order) : order_(std::move(order)), layers_(order_.layer_wise) {}

  bool done() const { return phase_of(state_.load()) >= kCutShort; }
  // Returns whether it is done.
  bool wait(Duration longest);
  void cancel();
  bool cancelled() const { return cancelled_.load(); }
  LayerProgress& layers() { return layers_; }
  // How many leading blocks are in place, or will be if a layer-wise load has begun.
  size_t count() const { return state_.load() >> 2; }
  // How many blocks of its groups a store has added to the cache.
  size_t added() const { return added_.load(); }
  void count_added(size_t blocks) { added_ += blocks; }

  // Completes the order, just before it is submitted.
  void route(std::shared_ptr<Session> session, Gate gate) {
    order_.session = std::move(session);
    order_.gate = gate;
  }
  // For the queue, which calls each once.
  Order take_order() { return std::move(order_); }
  void finish(size_t count);
  // For its pipeline. The first says whether a copy may start, and the second that none is under
  // way and that `count` leading blocks are in place.
  bool begin_copy();
  void go_idle(size_t count);
  // After `begin_copy`. It is not idle again, so cancelling it does nothing.
  void begin_layers(size_t count);

 private:
  // The state has the phase in its low bits, and above them the count that was last reported.
  enum Phase : uint32_t { kIdle, kCopying, kCutShort, kFinished };
  static Phase phase_of(uint32_t state) { return Phase(state & 3); }
  bool advance(Phase from, Phase to);
  void report(size_t count, Phase phase);

  Order order_;
  LayerProgress layers_;
  // No mutex, so that a forked child can still ask.
  std::atomic<uint32_t> state_ = kIdle;
  std::atomic<size_t> added_ = 0;
  std::atomic<bool> cancelled_ = false;
};

}  // namespace ucmd
