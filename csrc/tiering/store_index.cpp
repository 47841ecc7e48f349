#include "tiering/store_index.h"

#include <algorithm>

namespace ucmd {
namespace {

constexpr size_t kMaxKnownBlocks = 1 << 22;
constexpr size_t kForgottenPerStep = 4096;
constexpr ptrdiff_t kAnswersSearched = 256;  // As many as there are probes at once.

}  // namespace

void StoreIndex::add(uint64_t probe, GroupId group, const Hash& key, size_t store, uint64_t serial,
                     Time now) {
  if (index_.size() >= kMaxKnownBlocks) return;
  const BlockId id = index_.find_or_add(group, key);
  if (id >= known_.size()) known_.resize(id + size_t{1});
  if (index_[id].claims == 0 || known_[id].answer->cleared) {
    const auto last =
        std::next(answers_.rbegin(), std::min(std::ssize(answers_), kAnswersSearched));
    const auto own = std::find_if(answers_.rbegin(), last, [&](const Answer& each) {
      return each.probe == probe && !each.cleared;
    });
    known_[id] = {0,
                  own != last ? std::prev(own.base()) : answers_.insert(answers_.end(), {probe})};
    known_[id].answer->blocks.push_back(id);
    ++index_[id].claims;
  }
  if (known_[id].stores == 0) known_[id].serial = serial;
  if (known_[id].serial == serial) known_[id].stores |= 1 << store;
  extend(known_[id].answer, now);
}

void StoreIndex::keep(GroupId group, const Hash& key, Time now) {
  if (find(group, key) != 0) extend(known_[index_.find(group, key)].answer, now);
}

void StoreIndex::remove(GroupId group, const Hash& key, size_t store) {
  if (find(group, key) != 0) known_[index_.find(group, key)].stores &= ~(1 << store);
}

void StoreIndex::extend(std::list<Answer>::iterator answer, Time now) {
  answer->deadline = now + lifetime_;
  answers_.splice(answers_.end(), answers_, answer);
}

Time StoreIndex::expire(Time now) {
  for (size_t step = 0; !answers_.empty() && answers_.front().deadline <= now; ++step) {
    if (step == kForgottenPerStep) return now;
    Answer& answer = answers_.front();
    answer.cleared = true;
    if (answer.blocks.empty()) {
      answers_.pop_front();
    } else {
      if (--index_[answer.blocks.back()].claims == 0) index_.erase(answer.blocks.back());
      answer.blocks.pop_back();
    }
  }
  return answers_.empty() ? Time::max() : answers_.front().deadline;
}

}  // namespace ucmd
