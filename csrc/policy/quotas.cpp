#include "policy/quotas.h"

#include <algorithm>

namespace ucmd {

Quotas::Quotas(std::unique_ptr<Policy> inner, const BlockIndex& index,
               std::span<const double> shares, uint64_t capacity_bytes, QuotaOf quota_of,
               BytesOf bytes_of)
    : inner_(std::move(inner)),
      index_(index),
      quota_of_(std::move(quota_of)),
      bytes_of_(std::move(bytes_of)) {
  for (const double share : shares) {
    accounts_.push_back(
        {share, static_cast<uint64_t>(share * capacity_bytes), std::make_unique<Lru>(index)});
  }
}

void Quotas::resized(const PolicyLimits& limits) {
  inner_->resized(limits);
  for (Account& account : accounts_) account.limit_bytes = account.share * limits.capacity_bytes;
}

Quotas::Account* Quotas::account_of(GroupId group) {
  const auto quota = quota_of_(group);
  return quota ? &accounts_[*quota] : nullptr;
}

void Quotas::offered(const Stretch& stretch, const StoreHints& hints) {
  inner_->offered(stretch, hints);
  storing_ = account_of(stretch.group);
  coming_bytes_ = stretch.block_bytes * std::ranges::count_if(stretch.blocks, [&](BlockId block) {
                    return block == kNone || !index_[block].resident();
                  });
}

// However good another model's blocks are, they have no right to room beyond its share.
size_t Quotas::admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) {
  const Account* own = account_of(stretch.group);
  for (const Account& account : accounts_) {
    if (&account != own)
      owed_bytes += account.used_bytes - std::min(account.used_bytes, account.limit_bytes);
  }
  return inner_->admits(stretch, free_bytes, owed_bytes);
}

void Quotas::used(std::span<const BlockId> path) {
  inner_->used(path);
  storing_ = nullptr;
  if (Account* account = path.empty() ? nullptr : account_of(index_[path[0]].group)) {
    // A namespace can gain the name that a quota gives while it has blocks.
    for (const BlockId block : path) {
      if (index_[block].resident()) charge(block);
    }
    account->order->used(path);
  }
}

void Quotas::added(BlockId block, uint64_t bytes) {
  inner_->added(block, bytes);
  if (Account* account = account_of(index_[block].group)) charge(block, *account, bytes);
}

void Quotas::charge(BlockId block) {
  if (account_of_block(block)) return;
  if (Account* account = account_of(index_[block].group)) charge(block, *account, bytes_of_(block));
}

void Quotas::charge(BlockId block, Account& account, uint64_t bytes) {
  if (block >= charges_.size()) charges_.resize(index_.id_limit());
  charges_[block] = {bytes, &account};
  account.used_bytes += bytes;
  account.order->added(block, bytes);
}

void Quotas::grew(BlockId block, uint64_t bytes) {
  inner_->grew(block, bytes);
  if (Account* account = account_of_block(block)) {
    charges_[block].bytes += bytes;
    account->used_bytes += bytes;
  }
}

void Quotas::removed(BlockId block) {
  inner_->removed(block);
  if (Account* account = account_of_block(block)) {
    account->used_bytes -= std::exchange(charges_[block], {}).bytes;
    account->order->removed(block);
  }
}

void Quotas::became_evictable(BlockId block) {
  inner_->became_evictable(block);
  if (Account* account = account_of_block(block)) account->order->became_evictable(block);
}

BlockId Quotas::victim() {
  for (Account& account : accounts_) {
    const uint64_t bytes = account.used_bytes + (&account == storing_ ? coming_bytes_ : 0);
    if (bytes <= account.limit_bytes) continue;
    if (const BlockId block = account.order->victim(); block != kNone) return block;
  }
  return inner_->victim();
}

}  // namespace ucmd
