#include "policy/reuse_model.h"

#include <bit>
#include <cmath>

#include "common/memory.h"

namespace ucmd {
namespace {

// A feature has a row of weights. Most rows are a level and a curve over age, with a knot at every
// fourth bin. A *paced* row is a curve around an earlier gap, so what it learns holds at any pace.
// A *fine* feature has a weight for each bin, in three rows, and so can learn a sharp period.
constexpr int kRowBits = 13;
constexpr size_t kRowWeights = 16;
constexpr size_t kWeights = (kRowWeights << kRowBits) + kAgeBins;
constexpr size_t kBinsPerKnot = 4;  // So they make one Float4.
constexpr size_t kLevel = kRowWeights - 1;
constexpr float kBinsPerPacedKnot = 2;

// AdaGrad's rates.
constexpr float kLevelRate = 0.018;
constexpr float kCurveRate = 0.03;
constexpr float kFineRate = 0.05;
constexpr std::array<float, 2> kPacedRates{0.15, 0.08};  // For the usual gap, and the last.
// With this bound a rate never decays to nothing, so the model follows a change of traffic.
constexpr float kMaxSquaredGradients = 1000;

// The row for an unknown reply learns from one in four of the runs whose reply is known.
constexpr int kUnknownReplySampleBits = 2;
constexpr float kUnknownReplyBoost = 2;

constexpr size_t kHorizonBins = 16;

float width(size_t bin) { return kBinStarts[bin + 1] - kBinStarts[bin]; }

// Untrained, the chance for each request falls with age, so the policy starts out as LRU.
const auto kPriorLogits = [] {
  std::array<float, kAgeBins> logits;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    logits[bin] = std::log(0.12f * width(bin) / (kBinStarts[bin] + width(bin) / 2 + 100));
  }
  return logits;
}();

// How far along its curve each bin from a knot to the next lies.
constexpr Float4 kSteps{0, 0.25, 0.5, 0.75};

// The places of the same bins on a paced curve, in its own knots.
Float4 paced_places(int knot, uint8_t gap) {
  const Float4 bins = (static_cast<float>(knot) + kSteps) * float{kBinsPerKnot};
  const Float4 distances = (bins + 0.5f - (gap - 0.5f) / 4) / kBinsPerPacedKnot;
  return clamped(distances + float{kRowWeights / 2}, 0, kRowWeights - 1.01f);
}

}  // namespace

// Where each feature's row begins among the weights.
struct ReuseModel::Features {
  std::array<uint32_t, 19> curves;
  size_t curve_count = 0;
  std::array<uint32_t, 2> fine;
  std::array<uint32_t, 2> paced;
  std::array<uint8_t, 2> gaps;
  size_t paced_count = 0;
};

ReuseModel::ReuseModel() : weights_(kWeights), squared_gradients_(kWeights) {}

ReuseModel::Features ReuseModel::features_of(const Traits& traits) {
  Features features;
  auto row = [](uint64_t name, uint64_t context, uint64_t value) -> uint32_t {
    const uint64_t mixed = (name << 48 | context << 16 | value) * 0x9e3779b97f4a7c15;
    return kRowWeights * ((mixed ^ mixed >> 32) * 0xd1b54a32d192ed03 >> (64 - kRowBits));
  };
  auto add = [&](char name, uint64_t context, uint64_t value) {
    features.curves[features.curve_count++] = row(name, context, value);
  };
  auto pair = [](int first, int second) { return first << 8 | second; };
  const uint64_t task = traits.task << 1 | traits.windowed;
  const auto kind = static_cast<uint8_t>(traits.kind);
  // A conversation's old and new blocks come back together, so they learn together.
  const Kind family = traits.kind == Kind::kNextTurn ? Kind::kHistory : traits.kind;
  const uint64_t context = task << 3 | static_cast<uint8_t>(family);
  const int turn = std::bit_width(traits.kind == Kind::kShared ? traits.visits : traits.turn);
  features.fine = {row('T', task, 0), row('K', task, kind)};
  add('a', traits.windowed, kind);  // What a new label starts from.
  add('k', task, kind);
  add('m', task, traits.new_blocks / 2);
  add('q', task, turn);
  add('V', task, traits.length);
  add('v', task, pair(traits.length / 2, traits.new_blocks / 2));
  add('c', context, 0);
  add('r', context, turn);
  add('n', context, traits.new_blocks / 2);
  add('l', context, traits.length / 2);
  add('u', context, divide_up(traits.usual_gap, 8));
  add('g', context, divide_up(traits.last_gap, 8));
  add('f', context, std::bit_width(traits.forks));
  if (traits.passed_over) add('o', context, 0);
  if (traits.reply > 0) {
    add('e', task, traits.reply);
    add('D', task, traits.reply / 2);
    add('d', context, traits.reply);
    add('h', context, pair(traits.reply / 2, std::min(turn, 3)));
    add('i', context, pair(traits.reply / 2, traits.new_blocks / 4));
  } else {
    add('z', context, 0);  // It must be the last.
  }
  if (traits.usual_gap > 0) {
    features.paced = {row('U', context, std::min(turn, 4)), row('G', context, std::min(turn, 4))};
    features.gaps = {traits.usual_gap, traits.last_gap};
    features.paced_count = 2;
  }
  return features;
}

auto ReuseModel::sum_of_curves(const Features& features) const {
  std::array<Float4, kRowWeights / 4> sum{};
  for (size_t i = 0; i < features.curve_count; ++i) {
    for (size_t part = 0; part < sum.size(); ++part) {
      sum[part] += float4_at(&weights_[features.curves[i] + 4 * part]);
    }
  }
  return std::bit_cast<std::array<float, kRowWeights>>(sum);
}

// For the bins from a knot to the next. `curve` is the sum of the rows of level and curve.
inline Float4 ReuseModel::chances(const Features& features, const float* curve, size_t knot) const {
  const size_t bin = knot * kBinsPerKnot;
  Float4 logits = float4_at(&kPriorLogits[bin]) + curve[kLevel] + curve[knot] +
                  kSteps * (curve[knot + 1] - curve[knot]);
  for (const uint32_t row : features.fine) logits += float4_at(&weights_[row + bin]);
  for (size_t i = 0; i < features.paced_count; ++i) {
    const float* row = &weights_[features.paced[i]];
    const Float4 places = paced_places(knot, features.gaps[i]);
    const Float4 before = float4_at(row, whole_parts(places));
    logits += before + fractions(places) * (float4_at(row + 1, whole_parts(places)) - before);
  }
  return sigmoids(logits);
}

float ReuseModel::chance(const Features& features, size_t bin) const {
  return chances(features, sum_of_curves(features).data(), bin / kBinsPerKnot)[bin % kBinsPerKnot];
}

inline void ReuseModel::step(size_t at, float gradient, float rate) {
  float& squares = squared_gradients_[at];
  squares = std::min(squares + gradient * gradient, kMaxSquaredGradients);
  weights_[at] -= rate * gradient / std::sqrt(1 + squares);
}

// Moves a curve at a place that is `along` of the way from one knot to the next.
inline void ReuseModel::bend(size_t knot, float along, float error, float rate) {
  step(knot, error * (1 - along), rate);
  if (along > 0) step(knot + 1, error * along, rate);
}

inline void ReuseModel::train_curve(uint32_t row, size_t bin, float error, float boost) {
  step(row + kLevel, error, boost * kLevelRate);
  bend(row + bin / kBinsPerKnot, kSteps[bin % kBinsPerKnot], error, boost * kCurveRate);
}

void ReuseModel::train(const Traits& traits, size_t bin, float reused_share, float weight) {
  const Features features = features_of(traits);
  const size_t knot = bin / kBinsPerKnot, queue = bin % kBinsPerKnot;
  const float error = weight * (chance(features, bin) - reused_share);
  for (size_t i = 0; i < features.curve_count; ++i) train_curve(features.curves[i], bin, error, 1);
  for (const uint32_t row : features.fine) step(row + bin, error, kFineRate);
  for (size_t i = 0; i < features.paced_count; ++i) {
    const Float4 places = paced_places(knot, features.gaps[i]);
    bend(features.paced[i] + whole_parts(places)[queue], fractions(places)[queue], error,
         kPacedRates[i]);
  }
  if (traits.reply == 0 || (sampler_ += 0x9e3779b9) >> (32 - kUnknownReplySampleBits) != 0) return;

  // A prompt is judged before its reply is known, but nearly all training comes after. So one row
  // learns to stand in for the reply's rows. Without it a new prompt would lack their part of the
  // forecast, and could not be compared with the blocks that it displaces.
  Traits earlier = traits;
  earlier.reply = 0;
  const Features unknown = features_of(earlier);
  train_curve(unknown.curves[unknown.curve_count - 1], bin,
              weight * (chance(unknown, bin) - reused_share), kUnknownReplyBoost);
}

float ReuseModel::hit_rate(const Traits& traits, size_t first_bin) const {
  const Features features = features_of(traits);
  const auto curve = sum_of_curves(features);
  const size_t end = std::min(first_bin + kHorizonBins, kAgeBins);
  std::array<Float4, kAgeBins / kBinsPerKnot> forecast;
  for (size_t knot = first_bin / kBinsPerKnot; knot * kBinsPerKnot < end; ++knot) {
    forecast[knot] = chances(features, curve.data(), knot);
  }
  float waiting = 1, hits = 0, stay = 0, best = 0;
  for (size_t bin = first_bin; bin < end; ++bin) {
    // The result stands for the whole of the first bin, of which half is left on average.
    const float left = bin == first_bin ? 0.5f : 1.0f;
    const float reused = left * forecast[bin / kBinsPerKnot][bin % kBinsPerKnot];
    hits += waiting * reused;
    stay += waiting * (1 - reused / 2) * left * width(bin);
    waiting *= 1 - reused;
    best = std::max(best, hits / stay);
  }
  return best;
}

}  // namespace ucmd
