#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "client/copier.h"
#include "common/waiting.h"

namespace ucmd {

// The bytes of a group's packed block that belong to one layer of the model.
struct LayerSpan {
  uint32_t layer;
  uint16_t group;
  uint32_t begin;
  uint32_t end;
};

// How far a layer-wise load has got. Its queue writes this, and any thread reads it.
//
// A layer is *ready* once its copies are done or, on a GPU, queued ahead of a gate.
class LayerProgress {
 public:
  static constexpr uint32_t kAllLayers = 1 << 30;
  enum Answer { kReady, kNotYet, kOrdinary };

  explicit LayerProgress(bool wanted) : state_(wanted ? kUndecided : kForgone) {}

  bool undecided() const { return state_.load() == kUndecided; }
  // Waits for so many leading layers, which with 0 is only for the load to have begun.
  Answer wait(uint32_t layers, Duration longest) const;
  // Calls `visit(gate)` for what must open before so many leading layers may be read.
  template <typename Visit>
  void for_each_gate(uint32_t layers, Visit visit) const {
    const std::lock_guard lock(mutex_);
    uint64_t seen_slots = 0;
    for (auto mark = marks_.rbegin(); mark != marks_.rend(); ++mark) {
      if (mark->layer >= layers || seen_slots >> mark->slot & 1) continue;
      seen_slots |= uint64_t{1} << mark->slot;
      visit(mark->gate);
    }
  }

  // The load is, from now on, one to wait for as a whole.
  void forgo() { set(kForgone); }
  void reach(uint32_t layers) { set(kBegun + layers); }
  void add_gate(uint32_t layer, size_t slot, Gate gate);
  // For when they have opened.
  std::vector<Gate> take_gates();

 private:
  enum State : uint32_t { kUndecided, kForgone, kBegun };  // The last, plus the ready layers.
  struct Mark {
    uint32_t layer;
    size_t slot;
    Gate gate;
  };

  void set(uint32_t state);

  std::atomic<uint32_t> state_;
  mutable std::mutex mutex_;
  std::vector<Mark> marks_;
};

}  // namespace ucmd
