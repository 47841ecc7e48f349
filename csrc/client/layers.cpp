#include "client/layers.h"

namespace ucmd {

LayerProgress::Answer LayerProgress::wait(uint32_t layers, Duration longest) const {
  const Time deadline = Clock::now() + longest;
  for (uint32_t state; (state = state_.load()) != kForgone;) {
    if (state >= kBegun + std::min(layers, kAllLayers)) return kReady;
    const Duration left = deadline - Clock::now();
    if (left <= Duration::zero()) return kNotYet;
    futex_wait(state_, state, left);
  }
  return kOrdinary;
}

void LayerProgress::set(uint32_t state) {
  if (state_.exchange(state) != state) futex_wake(state_);
}

void LayerProgress::add_gate(uint32_t layer, size_t slot, Gate gate) {
  if (gate == 0) return;
  const std::lock_guard lock(mutex_);
  marks_.push_back({layer, slot, gate});
}

std::vector<Gate> LayerProgress::take_gates() {
  const std::lock_guard lock(mutex_);
  std::vector<Gate> gates;
  for (const Mark& mark : marks_) gates.push_back(mark.gate);
  marks_.clear();
  return gates;
}

}  // namespace ucmd
