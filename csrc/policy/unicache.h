#pragma once

#include <array>

#include "policy/leaf_queues.h"
#include "policy/policy.h"

namespace ucmd {

// UniCache (POMACS 2026), on leaves.
//
// Each task has a queue, which nominates one block. A fixed formula scores it by its age in
// seconds, and a weight that follows the queue's hits per byte scales the score. The labels "rag"
// and "single-turn" are single-turn tasks, whose decode output goes first. "agent" has an agent's
// pace, and any other label, or none, a chat's.
class UniCache final : public Policy {
 public:
  explicit UniCache(const BlockIndex& index);

  void requested(const Stretch& stretch) override;
  void offered(const Stretch& stretch, const StoreHints& hints) override;
  void added(BlockId block, uint64_t bytes) override;
  void grew(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override;
  void became_evictable(BlockId block) override { queues_.became_evictable(block); }
  BlockId victim() override;

 private:
  enum Queue : uint8_t { kDecoded, kRag, kSingleTurn, kAgent, kChat };
  static constexpr size_t kMaxQueues = 16;  // Further labels share the last.

  struct Task {
    std::string label;
    double weight = 1;
    double hits = 0;
    double bytes = 0;
    double usual_blocks = 0;  // The smoothed length of its prompts.
  };
  struct Usage {
    uint32_t used_at = 0;  // In sixteenths of a second. Ages are differences, so it may wrap.
    float bytes = 0;
    uint16_t depth = 0;
    uint8_t queue = kChat;
  };

  static bool single_turn(size_t queue) { return queue < kAgent; }
  uint8_t queue_for(std::string_view label);
  void set_time(Time now);
  void touch(BlockId block);
  double score(BlockId block) const;
  void reweigh();

  const BlockIndex& index_;
  std::vector<Task> tasks_;  // One per queue.
  LeafQueues queues_;
  HugeVector<Usage> usage_;
  uint32_t now_ = 0;
  uint64_t touches_ = 0;
  uint64_t requests_ = 0;
};

}  // namespace ucmd
