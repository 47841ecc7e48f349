#include "policy/unicache.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace ucmd {
namespace {

using Ticks = std::chrono::duration<int64_t, std::ratio<1, 16>>;

constexpr uint64_t kRequestsPerStep = 10;
// Ten requests are too few to judge a task by: one with no hit among them would lose all it has.
constexpr double kHitsKeptPerStep = 0.99;
constexpr double kLastLengthWeight = 0.01;
constexpr double kSingleTurnSeconds = 600;

double lognormal_survival(double seconds, double mu, double sigma) {
  if (seconds <= 0) return 1;
  return std::erfc((std::log(seconds) - mu) / (sigma * std::numbers::sqrt2)) / 2;
}

}  // namespace

UniCache::UniCache(const BlockIndex& index)
    : index_(index),
      tasks_{{}, {"rag"}, {"single-turn"}, {"agent"}, {"chat"}},
      queues_(index, kMaxQueues) {}

void UniCache::set_time(Time now) {
  now_ = std::chrono::duration_cast<Ticks>(now.time_since_epoch()).count();
}

uint8_t UniCache::queue_for(std::string_view label) {
  if (label.empty()) return kChat;
  const size_t queue = std::ranges::find(tasks_, label, &Task::label) - tasks_.begin();
  if (queue == tasks_.size() && queue < kMaxQueues) tasks_.push_back({std::string(label)});
  return std::min(queue, kMaxQueues - 1);
}

void UniCache::requested(const Stretch& stretch) {
  set_time(stretch.now);
  for (size_t i = stretch.blocks.size(); i-- > 0;) {
    const BlockId block = stretch.blocks[i];
    if (block == kNone || !index_[block].resident()) continue;
    ++tasks_[usage_[block].queue].hits;
    touch(block);
  }
  if (stretch.keys_before == 0 && ++requests_ % kRequestsPerStep == 0) reweigh();
}

void UniCache::offered(const Stretch& stretch, const StoreHints& hints) {
  set_time(stretch.now);
  usage_.resize(index_.id_limit());
  const uint8_t queue = queue_for(hints.task);
  for (size_t i = 0; i < stretch.blocks.size(); ++i) {
    const Block& block = index_[stretch.blocks[i]];
    if (block.resident()) continue;
    const bool decoded = stretch.blocks.size() - i + stretch.keys_after <= hints.decoded_keys;
    const size_t depth =
        block.parent == kNone ? stretch.keys_before + i : usage_[block.parent].depth + 1;
    usage_[stretch.blocks[i]] = {
        .depth = static_cast<uint16_t>(std::min<size_t>(depth, UINT16_MAX)),
        .queue = decoded && single_turn(queue) ? uint8_t{kDecoded} : queue};
  }
  if (stretch.keys_after > 0) return;
  const double length = usage_[stretch.blocks.back()].depth + 1;
  double& usual = tasks_[queue].usual_blocks;
  usual = usual == 0 ? length : std::lerp(usual, length, kLastLengthWeight);
}

void UniCache::added(BlockId block, uint64_t bytes) {
  usage_.resize(index_.id_limit());
  grew(block, bytes);
  touch(block);
}

void UniCache::grew(BlockId block, uint64_t bytes) {
  Usage& usage = usage_[block];
  tasks_[usage.queue].bytes -= usage.bytes;
  usage.bytes += bytes;
  tasks_[usage.queue].bytes += usage.bytes;
}

void UniCache::removed(BlockId block) {
  queues_.remove(block);
  tasks_[usage_[block].queue].bytes -= std::exchange(usage_[block].bytes, 0);
}

void UniCache::touch(BlockId block) {
  Usage& usage = usage_[block];
  usage.used_at = now_;
  const uint64_t shallowness = single_turn(usage.queue) ? UINT16_MAX - usage.depth : 0;
  queues_.place(block, usage.queue, shallowness << 48 | touches_++);
}

double UniCache::score(BlockId block) const {
  const Usage& usage = usage_[block];
  const double age = std::chrono::duration<double>(Ticks(now_ - usage.used_at)).count();
  if (usage.queue == kAgent) return lognormal_survival(age, 1.81, 1.092);
  if (!single_turn(usage.queue)) return lognormal_survival(age, 4.77, 1.279);
  // The paper divides by a constant, but blocks here may hold any number of tokens.
  const double offset = usage.depth / std::max(tasks_[usage.queue].usual_blocks, 1.0);
  return std::max(1 - offset, 0.0) * std::exp(-age / kSingleTurnSeconds);
}

BlockId UniCache::victim() {
  BlockId victim = queues_.lowest(kDecoded);
  if (victim != kNone) return victim;
  double lowest = INFINITY;
  for (size_t queue = kDecoded + 1; queue < tasks_.size(); ++queue) {
    const BlockId nominee = queues_.lowest(queue);
    if (nominee == kNone) continue;
    const double weighted = tasks_[queue].weight * score(nominee);
    if (weighted < lowest) lowest = weighted, victim = nominee;
  }
  return victim;
}

// A queue's share of the hits over its share of the bytes is, up to a factor, its hits per byte.
void UniCache::reweigh() {
  std::vector<Task*> active;
  double total_efficiency = 0;
  for (Task& task : std::span(tasks_).subspan(kDecoded + 1)) {
    if (task.bytes <= 0) continue;
    active.push_back(&task);
    total_efficiency += task.hits / task.bytes;
  }
  if (total_efficiency == 0) return;
  double sum = 0, sum_of_squares = 0;
  for (Task* task : active) {
    const double relative = task->hits / task->bytes / (total_efficiency / active.size());
    task->weight = 0.1 * task->weight + 0.9 * std::pow(relative, 5);
    task->hits *= kHitsKeptPerStep;
    sum += task->weight;
    sum_of_squares += task->weight * task->weight;
  }
  const double mean = sum / active.size();
  const double spread = 2 * std::sqrt(std::max(sum_of_squares / active.size() - mean * mean, 0.0));
  for (Task* task : active) {
    task->weight = std::clamp(std::clamp(task->weight, mean - spread, mean + spread), 0.001, 10.0);
  }
}

}  // namespace ucmd
