#include "policy/request_traits.h"

#include <bit>
#include <cmath>

namespace ucmd {
namespace {

constexpr uint8_t kForksWhenShared = 2;
constexpr uint8_t kForksWhenCommon = 8;  // To go on from such a block is to continue nobody.
constexpr uint32_t kRewrittenShare = 16;
constexpr float kLastGapWeight = 0.15;

uint8_t increment(uint8_t count) { return count + (count < UINT8_MAX); }

uint8_t gap_class(uint32_t age) {
  const size_t bin = std::ranges::upper_bound(kBinStarts, age) - kBinStarts.begin() - 1;
  if (bin >= kAgeBins) return 4 * kAgeBins;
  return 1 + 4 * bin + 4 * (age - kBinStarts[bin]) / (kBinStarts[bin + 1] - kBinStarts[bin]);
}

void note_gap(Traits& traits, const Traits& earlier, uint32_t age) {
  traits.last_gap = gap_class(age);
  traits.usual_gap =
      earlier.usual_gap == 0
          ? traits.last_gap
          : std::lround(std::lerp(earlier.usual_gap, traits.last_gap, kLastGapWeight));
}

void mark_continued(Runs& runs, std::span<RunSlice> segments) {
  const RunSlice* deeper = nullptr;
  for (size_t i = segments.size(); i-- > 0;) {
    RunSlice& segment = segments[i];
    if (segment.run == kNone) continue;
    const BlockRun& run = runs[segment.run];
    // A next turn may rewrite a little of the end of the prompt.
    const bool whole = segment.blocks + run.waiting / kRewrittenShare >= run.waiting;
    segment.continued = (run.ends_prompt && whole) ||
                        (deeper && deeper->continued && runs[deeper->run].born == run.born);
    deeper = &segment;
  }
}

bool alike(const Traits& left, const Traits& right) {
  if (left.kind != right.kind) return false;
  return left.kind == Kind::kShared ? std::bit_width(left.visits) == std::bit_width(right.visits)
                                    : left.forks == right.forks;
}

}  // namespace

uint8_t size_class(uint64_t count) { return std::bit_width(count * count); }

void divide_request(const Stretch& stretch, Runs& runs, std::span<RunSlice> segments,
                    std::vector<Part>& parts) {
  mark_continued(runs, segments);
  uint32_t new_blocks = 0;
  if (segments.back().run == kNone) {
    new_blocks = segments.back().blocks;
    segments = segments.first(segments.size() - 1);
  }

  Traits request;
  request.windowed = !stretch.linked;
  request.new_blocks = size_class(new_blocks);
  request.length = size_class(stretch.keys_before + stretch.keys.size() + stretch.keys_after);
  if (!segments.empty()) {
    const RunSlice& deepest = segments.back();
    const Traits& earlier = runs[deepest.run].traits;
    request.task = earlier.task;  // Until its store tells.
    if (earlier.forks < (deepest.continued ? kForksWhenCommon : kForksWhenShared)) {
      request.turn = increment(earlier.turn);
      note_gap(request, earlier, runs.age(deepest.run));
      if (deepest.continued) request.kind = Kind::kNextTurn;
    }
  }

  parts.clear();
  uint32_t blocks = 0;
  for (const RunSlice& segment : segments) {
    blocks += segment.blocks;
    if (segment.run == kNone) continue;  // Forgotten blocks go with the known ones behind them.
    const Traits& earlier = runs[segment.run].traits;
    Traits traits = request;
    traits.visits = increment(earlier.visits);
    traits.forks = segment.continued ? earlier.forks : increment(earlier.forks);
    traits.kind = traits.forks < kForksWhenShared ? Kind::kHistory : Kind::kShared;
    note_gap(traits, earlier, runs.age(segment.run));
    if (!parts.empty() &&
        (alike(parts.back().traits, traits) || parts.size() + 2 == Runs::kMaxSiblings)) {
      blocks += parts.back().blocks;
      parts.pop_back();
    }
    parts.push_back({traits, std::exchange(blocks, 0)});
  }

  const bool last_is_apart = new_blocks > 0 && stretch.keys_after == 0 && stretch.linked;
  if (new_blocks > last_is_apart) parts.push_back({request, new_blocks - last_is_apart});
  if (!parts.empty()) parts.back().ends_prompt = true;
  if (last_is_apart) {
    request.kind = Kind::kLast;
    parts.push_back({request, 1, true});
  }
}

}  // namespace ucmd
