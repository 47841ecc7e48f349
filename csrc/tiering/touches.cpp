#include "tiering/touches.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxTails = 1 << 16;  // In each round.
constexpr size_t kMaxPlanned = 1 << 14;
constexpr size_t kTouchedPerJob = 1024;
constexpr Duration kFirstDelay = 100ms;  // The rest of the prompt may be about to be written.
constexpr Duration kSecondDelay = 1100ms;

}  // namespace

void Touches::written(const BlockIndex& index, BlockId block, Time now) {
  std::deque<Tail>& tails = rounds_[0];
  if (index[block].parent == kNone) return;
  if (!tails.empty() &&
      (tails.back().block == block || tails.back().block == index[block].parent)) {
    tails.back().block = block;
  } else if (tails.size() < kMaxTails) {
    tails.push_back({block, now + kFirstDelay});
  }
}

// Prompts that share a head walk it once, and it comes after all of their tails.
void Touches::plan(const BlockIndex& index, Time now) {
  ++plans_;
  planned_in_.resize(index.id_limit());
  for (size_t round = 0; round < kRounds; ++round) {
    std::deque<Tail>& tails = rounds_[round];
    for (; !tails.empty() && tails.front().due <= now && planned_.size() < kMaxPlanned;
         tails.pop_front()) {
      const size_t first = planned_.size();
      for (BlockId block = tails.front().block; block != kNone; block = index[block].parent) {
        if (index[block].unused() || std::exchange(planned_in_[block], plans_) == plans_) break;
        planned_.push_back(block);
      }
      std::reverse(planned_.begin() + first, planned_.end());
      if (planned_.size() == first || round + 1 == kRounds) continue;
      const BlockId middle = index[planned_[(first + planned_.size()) / 2]].parent;
      if (middle != kNone && rounds_[round + 1].size() < kMaxTails) {
        rounds_[round + 1].push_back({middle, now + kSecondDelay * (1 << round)});
      }
    }
  }
}

Time Touches::advance(Locations& at, BackendId store, Time now) {
  Time due = planned_.empty() ? Time::max() : now;
  for (const auto& tails : rounds_) due = tails.empty() ? due : std::min(due, tails.front().due);
  if (due == Time::max() || !at.backends.can_launch(store, JobKind::kTouch)) return Time::max();
  if (due = std::max(due, rest_until_); due > now) return due;
  const BlockIndex& index = at.dram.index();
  if (planned_.empty()) plan(index, now);
  Job job;
  for (; !planned_.empty() && job.entries.size() < kTouchedPerJob; planned_.pop_back()) {
    const Block& block = index[planned_.back()];
    const Namespace* space = block.unused() ? nullptr : at.namespaces.of_group(block.group);
    if (space == nullptr || !at.may_move(*space)) continue;
    if (block.resident()) space = &at.namespaces.of(at.dram.key_of(planned_.back()));
    for_each_shard(*space, block.group - space->first_group, block.hash,
                   parent_of(index, planned_.back()),
                   [&](const EntryKey& key) { job.entries.push_back(key); });
  }
  at.backends.launch({JobKind::kTouch, store}, std::move(job), now);
  return now;
}

}  // namespace ucmd
