#pragma once

#include "policy/policy.h"

namespace ucmd {

// Least recently used, ageing a request's tail before its head.
//
// A block that reaches the old end while it cannot be evicted is *parked*: it leaves the list, and
// returns to the old end once it can. So no block is skipped twice.
class Lru final : public Policy {
 public:
  explicit Lru(const BlockIndex& index) : index_(index) {}

  void added(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override { unlink(block); }
  void used(std::span<const BlockId> path) override;
  void became_evictable(BlockId block) override;
  BlockId victim() override;

 private:
  static constexpr BlockId kUnlinked = kNone - 1;
  struct Links {
    BlockId newer = kUnlinked;
    BlockId older = kUnlinked;
  };

  BlockId& older_than(BlockId block) { return block == kNone ? newest_ : links_[block].older; }
  BlockId& newer_than(BlockId block) { return block == kNone ? oldest_ : links_[block].newer; }
  void link_behind(BlockId newer, BlockId block);
  void unlink(BlockId block);

  const BlockIndex& index_;
  HugeVector<Links> links_;
  BlockId newest_ = kNone;
  BlockId oldest_ = kNone;
};

}  // namespace ucmd
