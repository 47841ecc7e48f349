#include "cache/retirement.h"

#include <cmath>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

// Each bounds the recent namespaces, and also the old ones.
constexpr size_t kMaxIdleNamespaces = 1024;
constexpr size_t kMaxIdleBytes = 16 << 20;
constexpr Duration kRecent = 1h;
constexpr Duration kDay = 24h;
// Long enough for a client to reconnect, and for one of the last daemon to map the arena again.
constexpr Duration kPrivateGrace = 3s;
constexpr Duration kPrivateGraceAtStart = 10s;
constexpr Duration kShortestReviewGap = 250ms;
constexpr Duration kLongestReviewGap = 10min;
constexpr size_t kNamespacesPerSlice = 256;

}  // namespace

void Retirement::entered(Namespace& space) {
  ++space.clients;
  space.had_client = true;
  space.ending = false;
  space.idle_since.reset();
  namespaces_.renew_note(space);
}

void Retirement::close_some() {
  for (size_t done = 0; done < kNamespacesPerSlice && !left_.empty(); ++done) {
    --left_.front()->clients;
    namespaces_.close(*left_.front());
    left_.pop_front();
  }
}

Time Retirement::advance(Time now) {
  if (!left_.empty()) {
    close_some();
  } else if (next_serial_) {
    next_serial_ = namespaces_.for_some(*next_serial_, kNamespacesPerSlice,
                                        [&](Namespace& space) { review(space, now); });
    if (next_serial_) return now;
    choose_among(std::exchange(recent_, {}));
    choose_among(std::exchange(old_, {}));
  } else if (!chosen_.empty()) {
    for (size_t done = 0; done < kNamespacesPerSlice && !chosen_.empty(); ++done) {
      Namespace* space = namespaces_.find(chosen_.back());
      if (space && space->idle_since) end(*space);
      chosen_.pop_back();
    }
  } else if (sweep_) {
    auto doomed = [&](BlockId block, const Entry&) {
      return sweep_->tier().any_entry(
          block, [&](const Entry& entry) { return namespaces_.of(entry.key).ending; });
    };
    if (!sweep_->step(doomed)) sweep_.reset();
  } else if (auto next = std::ranges::find(tiers_, true, &Swept::wanted); next != tiers_.end()) {
    next->wanted = false;
    sweep_.emplace(*next->tier);
  } else {
    if (std::exchange(namespaces_.some_closed, false)) next_review_ = now;
    const Time due = std::max(next_review_, reviewed_at_ + kShortestReviewGap);
    if (now < due) return due;
    reviewed_at_ = now;
    next_review_ = Time::max();
    next_serial_ = 0;
  }
  return now;
}

void Retirement::review(Namespace& space, Time now) {
  const uint64_t payload_bytes = space.dram.payload_bytes + space.lower.payload_bytes;
  if (space.clients > 0) return;
  if (!space.idle_since) space.idle_since = now;
  if (payload_bytes == 0) return;
  const Duration idle = now - *space.idle_since;
  const Duration grace = space.had_client ? kPrivateGrace : kPrivateGraceAtStart;
  // One that is ending already had a block between two tiers when they were swept.
  if (space.ending || (space.is_private && idle >= grace)) return end(space);
  next_review_ =
      std::min(next_review_, now + (space.is_private ? grace - idle : kLongestReviewGap));
  if (!space.had_client && idle < kDay) return;
  // Its blocks are hits for the rest of its family.
  if (std::ranges::any_of(space.family->members, &Namespace::clients)) return;
  const double days = std::floor(std::chrono::duration<double>(idle) / kDay);
  const size_t groups_bytes =
      space.spec.groups.size() * space.spec.groups[0].shard_bytes.size() * 4;
  (idle < kRecent ? recent_ : old_)
      .push_back({payload_bytes * std::exp2(-days), *space.idle_since, space.serial,
                  space.spec.description.size() + groups_bytes, space.spec.digest});
}

// A sweep reads the whole index, so it makes room for a quarter more.
void Retirement::choose_among(std::vector<Candidate> candidates) {
  size_t bytes = 0;
  for (const Candidate& each : candidates) bytes += each.bytes;
  if (candidates.size() <= kMaxIdleNamespaces && bytes <= kMaxIdleBytes) return;
  const size_t most = std::min(candidates.size(), kMaxIdleNamespaces / 4 * 3);
  auto better = [](const Candidate& left, const Candidate& right) {
    return std::tie(left.worth, left.idle_since, left.serial) >
           std::tie(right.worth, right.idle_since, right.serial);
  };
  std::ranges::nth_element(candidates, candidates.begin() + most, better);
  std::sort(candidates.begin(), candidates.begin() + most, better);
  bytes = 0;
  for (size_t rank = 0; rank < candidates.size(); ++rank) {
    bytes += candidates[rank].bytes;
    if (rank >= most || bytes > kMaxIdleBytes / 4 * 3) chosen_.push_back(candidates[rank].digest);
  }
}

void Retirement::end(Namespace& space) {
  space.ending = true;
  for (Swept& each : tiers_) each.wanted |= (space.*each.usage).entries > 0;
  next_review_ = reviewed_at_;
}

}  // namespace ucmd
