#include "policy/reuse_model.h"

#include <bit>
#include <cmath>

#include "common/memory.h"

namespace ucmd {
namespace {

constexpr int kRowBits = 12;
constexpr size_t kHorizonBins = 16;
// Untrained, every bin has the same chance. Bins widen, so the policy starts out as LRU.
constexpr float kPriorLogit = -3.5;

// AdaGrad's rates. The features that every run of a task has can afford a fast one for each bin.
constexpr size_t kBaseFeatures = 2;
constexpr float kBaseBinRate = 0.05;
constexpr float kBinRate = 0.015;
constexpr float kBroadRate = 0.025;
constexpr float kPacedRate = 0.15;
// With this bound a rate never decays to nothing, so the model follows a change of traffic.
constexpr float kMaxSquaredGradients = 1000;

float sigmoid(float logit) { return 1 / (1 + std::exp(-std::clamp(logit, -30.0f, 30.0f))); }

}  // namespace

struct ReuseModel::Features {
  std::array<uint16_t, 15> rows;
  size_t count = 0;
  // This row is read by the distance from the usual gap, so what it learns holds at any pace.
  uint16_t paced_row = 0;
  int usual_bin = -1;

  bool paced() const { return usual_bin >= 0; }
  size_t paced_column(int bin) const { return std::clamp(bin - usual_bin, -12, 12) + 12; }
};

ReuseModel::ReuseModel() : weights_(1 << kRowBits), squared_gradients_(1 << kRowBits) {}

ReuseModel::Features ReuseModel::features_of(const Traits& traits) {
  Features features;
  auto row = [](uint64_t name, uint64_t context, uint64_t value) {
    const uint64_t mixed = (name << 48 | context << 16 | value) * 0x9e3779b97f4a7c15;
    return (mixed ^ mixed >> 32) * 0xd1b54a32d192ed03 >> (64 - kRowBits);
  };
  auto add = [&](char name, uint64_t context, uint64_t value) {
    features.rows[features.count++] = row(name, context, value);
  };
  const uint64_t task = traits.task << 1 | traits.windowed;
  // A conversation's old and new blocks come back together, so they learn together.
  const Kind family = traits.kind == Kind::kNextTurn ? Kind::kHistory : traits.kind;
  const uint64_t context = task << 3 | static_cast<uint8_t>(family);
  const int turn = std::bit_width(traits.kind == Kind::kShared ? traits.visits : traits.turn);
  add('t', task, 0);
  add('k', task, static_cast<uint8_t>(traits.kind));
  add('c', context, 0);
  add('r', context, turn);
  add('n', context, traits.new_blocks / 2);
  add('l', context, traits.length / 2);
  add('N', context, traits.new_blocks);
  add('L', context, traits.length);
  add('e', context, traits.earlier_new_blocks / 2 << 8 | traits.new_blocks / 2);
  add('s', context, traits.length / 4 << 8 | traits.new_blocks / 4);
  add('u', context, divide_up(traits.usual_gap, 8));
  add('g', context, divide_up(traits.last_gap, 8));
  add('f', context, std::bit_width(traits.forks));
  if (traits.passed_over) add('o', context, 0);
  if (traits.decoded > 0) add('d', context, traits.decoded);
  if (traits.usual_gap > 0) {
    features.paced_row = row('p', context, std::min(turn, 4));
    features.usual_bin = (traits.usual_gap - 1) / 4;
  }
  return features;
}

void ReuseModel::train(const Traits& traits, size_t bin, float reused_share, float weight) {
  const Features features = features_of(traits);
  const size_t coarse = kCoarse + bin / 4;
  float logit = kPriorLogit;
  for (size_t i = 0; i < features.count; ++i) {
    const Row& row = weights_[features.rows[i]];
    logit += row[bin] + row[coarse] + row[kOverall];
  }
  if (features.paced()) logit += weights_[features.paced_row][features.paced_column(bin)];

  const float gradient = weight * (sigmoid(logit) - reused_share);
  auto step = [&](size_t row, size_t column, float rate) {
    float& squares = squared_gradients_[row][column];
    squares = std::min(squares + gradient * gradient, kMaxSquaredGradients);
    weights_[row][column] -= rate * gradient / std::sqrt(1 + squares);
  };
  for (size_t i = 0; i < features.count; ++i) {
    step(features.rows[i], bin, i < kBaseFeatures ? kBaseBinRate : kBinRate);
    step(features.rows[i], coarse, kBroadRate);
    step(features.rows[i], kOverall, kBroadRate);
  }
  if (features.paced()) step(features.paced_row, features.paced_column(bin), kPacedRate);
}

float ReuseModel::hit_rate(const Traits& traits, size_t first_bin) const {
  const Features features = features_of(traits);
  Row sums{};
  for (size_t i = 0; i < features.count; ++i) {
    const Row& row = weights_[features.rows[i]];
    for (size_t column = 0; column < row.size(); ++column) sums[column] += row[column];
  }
  float waiting = 1, hits = 0, stay = 0, best = 0;
  for (size_t bin = first_bin; bin < std::min(first_bin + kHorizonBins, kAgeBins); ++bin) {
    float logit = kPriorLogit + sums[bin] + sums[kCoarse + bin / 4] + sums[kOverall];
    if (features.paced()) logit += weights_[features.paced_row][features.paced_column(bin)];
    const float chance = sigmoid(logit);
    hits += waiting * chance;
    stay += waiting * (1 - chance / 2) * (kBinStarts[bin + 1] - kBinStarts[bin]);
    waiting *= 1 - chance;
    best = std::max(best, hits / stay);
    if (hits + waiting <= best * stay) break;  // No longer stay can do better.
  }
  return best;
}

}  // namespace ucmd
