#include "policy/runs.h"

#include <bit>
#include <cmath>
#include <numeric>

namespace ucmd {
namespace {

// A tier that is refilled at a restart has all its runs of one age. They move on over many requests
// rather than stall one.
constexpr size_t kMaxLeaversPerBin = 4 * Runs::kMaxSiblings;

// A purge turns every run into history at once. That too is trimmed over many requests.
constexpr size_t kMaxTrimmedRuns = 4096;

// Sixteen grades to an octave. Positive floats are ordered as their bits are.
size_t grade_of(float worth) { return std::bit_cast<uint32_t>(worth) >> 19; }

bool is_reused(const Traits& traits) { return traits.visits > 0 || traits.turn > 0; }

}  // namespace

// A ticket has room for 16 million runs. A ghost of any further run is simply not recognised.
RunId Runs::redeem(uint32_t ticket) const {
  const RunId id = ticket >> 8;
  return id < runs_.size() && ticket_of(id) == ticket && runs_[id].waiting > runs_[id].resident
             ? id
             : kNone;
}

void Runs::tick() {
  ++clock_;
  for (size_t bin = 0; bin + 1 < kAgeBins; ++bin) {
    const List& runs = bins_[bin];
    for (size_t left = 0; left < kMaxLeaversPerBin; ++left) {
      if (runs.first == kNone || age(runs.first) < kBinStarts[bin + 1]) break;
      leave_bin(runs.first);
    }
  }
}

// Training waits for the end of a bin. Otherwise the reused blocks would be counted before the
// others, and every chance would look too high.
void Runs::leave_bin(RunId id) {
  BlockRun& run = runs_[id];
  train(run, 1);
  if (run.waiting == 0) return end(id);
  by_age_.remove(bins_[run.bin], id);
  by_age_.append(bins_[++run.bin], id);
  run.reused = 0;
  run.traits.passed_over = run.forked;
  revalue(id);
}

void Runs::train(const BlockRun& run, float elapsed_share) {
  const float exposed = run.reused + run.waiting * elapsed_share;
  if (exposed <= 0) return;
  // A long run is worth more than a short one, but it is still only one observation.
  const float weight = exposed / run.blocks * std::pow(run.blocks / 16.0f, 0.2f);
  model_.train(run.traits, run.bin, run.reused / exposed, weight);
}

void Runs::trim(uint64_t max_ghosts) {
  for (size_t ended = 0; ended < kMaxTrimmedRuns; ++ended) {
    if (absent_count_ <= max_absent_count_ && absent_blocks_ <= max_ghosts) return;
    const BlockRun& run = runs_[absent_.first];
    const float width = kBinStarts[run.bin + 1] - kBinStarts[run.bin];
    train(run, std::min((age(absent_.first) - kBinStarts[run.bin]) / width, 1.0f));
    end(absent_.first);
  }
}

RunId Runs::add(const Traits& traits, float block_bytes, float position_bytes) {
  RunId id = free_.last;
  if (id == kNone) {
    id = runs_.size();
    runs_.emplace_back();
  } else {
    by_age_.remove(free_, id);
  }
  runs_[id] = {.traits = traits,
               .generation = runs_[id].generation,
               .born = clock_,
               .block_bytes = block_bytes,
               .position_bytes = position_bytes};
  by_age_.append(bins_[0], id);
  by_absence_.append(absent_, id);
  ++absent_count_;
  return id;
}

void Runs::end(RunId id) {
  BlockRun& run = runs_[id];
  by_age_.remove(bins_[run.bin], id);
  by_age_.append(free_, id);
  by_absence_.remove(absent_, id);
  --absent_count_;
  absent_blocks_ -= std::exchange(run.waiting, 0);
  ++run.generation;
  unrank(id);
}

void Runs::add_blocks(RunId id, uint32_t count) {
  BlockRun& run = runs_[id];
  run.blocks += count;
  run.waiting += count;
  if (run.resident == 0) absent_blocks_ += count;
}

// A ghost can be mistaken, so the count is not trusted to leave the resident blocks out.
void Runs::remove_blocks(RunId id, uint32_t count, bool reused) {
  BlockRun& run = runs_[id];
  count = std::min(count, run.waiting - run.resident);
  run.waiting -= count;
  if (reused) run.reused += count;
  if (run.resident == 0) absent_blocks_ -= count;
}

void Runs::add_resident(RunId id, int32_t count) {
  if (count == 0) return;
  BlockRun& run = runs_[id];
  if (run.resident == 0) {
    by_absence_.remove(absent_, id);
    --absent_count_;
    absent_blocks_ -= run.waiting;
    run.worth = worth(id);
    if (ranked(id)) rank(id);
  }
  tally(id, count);
  run.resident += count;
  run.waiting = std::max(run.waiting, run.resident);
  if (run.resident == 0) {
    by_absence_.append(absent_, id);
    ++absent_count_;
    absent_blocks_ += run.waiting;
  }
}

float Runs::worth(RunId id) const {
  Traits traits = runs_[id].traits;
  traits.passed_over = runs_[id].forked;
  return model_.hit_rate(traits, runs_[id].bin) / runs_[id].position_bytes;
}

void Runs::revalue(RunId id) {
  BlockRun& run = runs_[id];
  if (run.resident == 0) return unrank(id);
  tally(id, -int64_t{run.resident});
  run.worth = worth(id);
  tally(id, run.resident);
  if (ranked(id)) rank(id);
}

void Runs::tally(RunId id, int64_t blocks) {
  const BlockRun& run = runs_[id];
  if (!is_reused(run.traits)) return;
  const size_t grade = grade_of(run.worth);
  if (grade >= reused_bytes_.size()) reused_bytes_.resize(grade + 1);
  reused_bytes_[grade] += blocks * static_cast<int64_t>(run.block_bytes);
}

uint64_t Runs::reused_bytes_above(float worth) const {
  const size_t first = std::min(grade_of(worth) + 1, reused_bytes_.size());
  return std::reduce(reused_bytes_.begin() + first, reused_bytes_.end());
}

bool Runs::is_reused_above(RunId id, float worth) const {
  return is_reused(runs_[id].traits) && grade_of(runs_[id].worth) > grade_of(worth);
}

// Among equals, the oldest goes first.
void Runs::rank(RunId id) {
  const BlockRun& run = runs_[id];
  ranking_.set(0, id, uint64_t{std::bit_cast<uint32_t>(run.worth)} << 32 | run.born);
}

}  // namespace ucmd
