#pragma once

#include <functional>
#include <optional>

#include "policy/lru.h"

namespace ucmd {

// Another policy, except that a model above its share of the tier loses its own blocks first, the
// least recently used. So a model may fill room that is free, but takes no other model's.
class Quotas final : public Policy {
 public:
  using QuotaOf = std::function<std::optional<size_t>(GroupId)>;
  using BytesOf = std::function<uint64_t(BlockId)>;

  Quotas(std::unique_ptr<Policy> inner, const BlockIndex& index, std::span<const double> shares,
         uint64_t capacity_bytes, QuotaOf quota_of, BytesOf bytes_of);

  // This is of no use afterwards.
  std::unique_ptr<Policy> take_inner() { return std::move(inner_); }
  // Counts a resident block that came before its quota did.
  void charge(BlockId block);
  uint64_t used_bytes(size_t quota) const { return accounts_[quota].used_bytes; }

  void requested(const Stretch& stretch) override { inner_->requested(stretch); }
  void offered(const Stretch& stretch, const StoreHints& hints) override;
  size_t admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) override;
  void labelled(GroupId group, const Hash& key, const Label& label) override {
    inner_->labelled(group, key, label);
  }
  void used(std::span<const BlockId> path) override;
  void prefetch(BlockId block) const override { inner_->prefetch(block); }
  void added(BlockId block, uint64_t bytes) override;
  void grew(BlockId block, uint64_t bytes) override;
  void removed(BlockId block) override;
  void became_evictable(BlockId block) override;
  BlockId victim() override;
  void resized(const PolicyLimits& limits) override;
  uint64_t history_bytes() const override { return inner_->history_bytes(); }

 private:
  struct Account {
    double share;
    uint64_t limit_bytes;
    std::unique_ptr<Lru> order;
    uint64_t used_bytes = 0;
  };

  struct Charge {
    uint64_t bytes;
    Account* account;
  };

  void charge(BlockId block, Account& account, uint64_t bytes);
  Account* account_of(GroupId group);
  Account* account_of_block(BlockId block) {
    return block < charges_.size() ? charges_[block].account : nullptr;
  }

  std::unique_ptr<Policy> inner_;
  const BlockIndex& index_;
  QuotaOf quota_of_;
  BytesOf bytes_of_;
  std::vector<Account> accounts_;
  HugeVector<Charge> charges_;  // By resident block.
  Account* storing_ = nullptr;  // Whose store is making room, and how much it is about to add.
  uint64_t coming_bytes_ = 0;
};

}  // namespace ucmd
