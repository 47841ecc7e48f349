#include "cache/holds.h"

#include <algorithm>
#include <random>
#include <utility>

namespace ucmd {
namespace {

// Past either bound the oldest hold ends early, so a flood of lookups costs bounded memory.
constexpr size_t kMaxHolds = 1 << 15;
constexpr size_t kMaxClaims = 1 << 22;
// Holds that are due together end over several calls, of about this many claims each.
constexpr size_t kClaimsPerSlice = 1 << 13;
constexpr size_t kClaimsWorthAHold = 16;

}  // namespace

Holds::Holds(Tier& tier) : tier_(tier) {
  std::random_device source;
  for (uint64_t& word : id_source_) word = std::uniform_int_distribution<uint64_t>()(source);
  take_id();
}

// No hold may outlast a later one.
void Holds::set_lifetime(Duration lifetime) {
  lifetime_ = lifetime;
  const Time latest = Clock::now() + lifetime;
  for (Hold& hold : holds_) hold.deadline = std::min(hold.deadline, latest);
}

// An engine's users can see an id in a hand-off, so it must say nothing of the others. Nor does one
// from an earlier daemon name anything. They fit an int64, and are never 0.
uint64_t Holds::take_id() {
  ++id_source_.back();
  return std::exchange(next_id_, hash_of_key(std::as_bytes(std::span(id_source_))).low >> 1 | 1);
}

void Holds::add(std::span<const BlockId> blocks, std::span<const BlockId> lower_blocks,
                AttachmentId owner, Time now) {
  const uint64_t id = take_id();
  const std::pair owner_key(owner, blocks.back());
  for (auto [same, last] = by_owner_and_last_block_.equal_range(owner_key); same != last; ++same) {
    if (std::ranges::equal(same->second->blocks, blocks)) {
      ++same->second->lookups;
      return extend(same->second, now);
    }
  }
  for (const BlockId block : blocks) tier_.claim(block);
  for (const BlockId block : lower_blocks) lower_->claim(block);
  claims_ += blocks.size();
  const Position hold =
      holds_.insert(holds_.end(), Hold{id,
                                       now + lifetime_,
                                       owner,
                                       1,
                                       {blocks.begin(), blocks.end()},
                                       {lower_blocks.begin(), lower_blocks.end()}});
  by_id_.emplace(id, hold);
  if (owner != kNone) by_owner_and_last_block_.emplace(owner_key, hold);
  while (holds_.size() > 1 && (holds_.size() > kMaxHolds || claims_ > kMaxClaims)) {
    end(holds_.begin());
  }
}

bool Holds::renew(uint64_t id, Time now) {
  const auto found = by_id_.find(id);
  if (found != by_id_.end()) extend(found->second, now);
  return found != by_id_.end();
}

void Holds::drop(uint64_t id) {
  if (const auto found = by_id_.find(id); found != by_id_.end()) end(found->second);
}

void Holds::transferred(AttachmentId owner, std::span<const BlockId> blocks) {
  for (const BlockId block : blocks) {
    if (by_owner_and_last_block_.empty()) return;
    const auto found = by_owner_and_last_block_.find({owner, block});
    if (found != by_owner_and_last_block_.end() && --found->second->lookups == 0) {
      end(found->second);
    }
  }
}

void Holds::drop_owned_by(AttachmentId owner) {
  auto next = by_owner_and_last_block_.lower_bound({owner, 0});
  for (; next != by_owner_and_last_block_.end() && next->first.first == owner; ++next) {
    next->second->deadline = Time::min();
    holds_.splice(holds_.begin(), holds_, next->second);
  }
  expire(Time::min());
}

Time Holds::expire(Time now) {
  size_t ended = 0;
  while (ended < kClaimsPerSlice && !holds_.empty() && holds_.front().deadline <= now) {
    ended += holds_.front().blocks.size() + kClaimsWorthAHold;
    end(holds_.begin());
  }
  return holds_.empty() ? Time::max() : holds_.front().deadline;
}

void Holds::extend(Position hold, Time now) {
  hold->deadline = now + lifetime_;
  holds_.splice(holds_.end(), holds_, hold);
}

void Holds::end(Position hold) {
  if (hold->owner != kNone) {
    auto listed = by_owner_and_last_block_.lower_bound({hold->owner, hold->blocks.back()});
    while (listed->second != hold) ++listed;
    by_owner_and_last_block_.erase(listed);
  }
  for (const BlockId block : hold->blocks) tier_.unclaim(block);
  for (const BlockId block : hold->lower_blocks) lower_->unclaim(block);
  claims_ -= hold->blocks.size();
  by_id_.erase(hold->id);
  holds_.erase(hold);
}

}  // namespace ucmd
