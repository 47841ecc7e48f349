#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "policy/float4.h"

namespace ucmd {

// Ages are counted in requests, and fall into bins that widen by a factor of about 1.4.
constexpr size_t kAgeBins = 48;
constexpr auto kBinStarts = [] {
  std::array<uint32_t, kAgeBins + 1> starts{};
  for (size_t bin = 1; bin <= kAgeBins; ++bin) {
    starts[bin] = std::max<uint32_t>(starts[bin - 1] + 2, starts[bin - 1] * 1.42);
  }
  return starts;
}();

enum class Kind : uint8_t {
  kCold,      // New, in a request that continues none.
  kNextTurn,  // New, in a request that continues an earlier one.
  kLast,      // New, and the end of its prompt, which the next turn often rewrites.
  kHistory,   // Seen before, in one conversation.
  kShared,    // Seen before, in several.
  kStored,    // Stored with no request for it.
  kDecoded,   // The same, and decode output.
};

// What was known of some blocks when they were last requested. Sizes are logarithmic classes.
struct Traits {
  uint16_t task = 0;  // A digest of the label.
  Kind kind = Kind::kCold;
  uint8_t turn = 0;       // How many requests the conversation had before this one.
  uint8_t visits = 0;     // How many had these blocks.
  uint8_t forks = 0;      // How many of those left out the end of the one before.
  uint8_t usual_gap = 0;  // The smoothed age at reuse, in quarters of a bin, from 1. 0 if none.
  uint8_t last_gap = 0;
  uint8_t new_blocks = 0;
  uint8_t length = 0;
  uint8_t reply = 0;  // In tokens. 0 until it is known.
  bool windowed : 1 = false;
  bool passed_over : 1 = false;  // A request has since taken the blocks before them, and forked.
};

// Learns online the chance that blocks with given traits are requested again in each bin of age,
// if they were not before. It is a logistic regression on hashed features, of a fixed size.
class ReuseModel {
 public:
  ReuseModel();

  // Blocks spent a bin waiting, and this share of them was requested.
  void train(const Traits& traits, size_t bin, float reused_share, float weight);
  // The hits that a block earns per request that it stays, if it is kept for the best while.
  float hit_rate(const Traits& traits, size_t bin) const;

 private:
  struct Features;

  static Features features_of(const Traits& traits);
  auto sum_of_curves(const Features& features) const;
  Float4 chances(const Features& features, const float* curve, size_t knot) const;
  float chance(const Features& features, size_t bin) const;
  void step(size_t at, float gradient, float rate);
  void bend(size_t knot, float along, float error, float rate);
  void train_curve(uint32_t row, size_t bin, float error, float boost);

  std::vector<float> weights_;
  std::vector<float> squared_gradients_;
  uint32_t sampler_ = 0;  // Steps by the golden ratio, so it keeps time with no cycle of runs.
};

}  // namespace ucmd
