#include "policy/adaptive.h"

#include <bit>

namespace ucmd {
namespace {

constexpr uint64_t kGhostSlotsPerBlock = 32;
// Blocks that are stored with no lookup join the run before them only while it is this young.
constexpr uint32_t kMaxJoinedAge = 16;
// No store is declined this soon after the tier first fills, or with less than this share of the
// tier left to write.
constexpr uint64_t kRequestsBeforeDeclining = 64;
constexpr uint64_t kAlwaysAdmittedShare = 64;

uint16_t digest_of(std::string_view task) {
  return task.empty() ? 0 : std::hash<std::string_view>{}(task);
}

}  // namespace

Adaptive::Adaptive(const BlockIndex& index, const PolicyLimits& limits)
    : index_(index),
      capacity_bytes_(limits.capacity_bytes),
      runs_(limits.history_bytes / 2),
      ghosts_(limits.history_bytes / 2) {}

void Adaptive::resized(const PolicyLimits& limits) {
  capacity_bytes_ = limits.capacity_bytes;
  runs_.set_cap(limits.history_bytes / 2);
  ghosts_.set_cap(limits.history_bytes / 2);
}

RunId Adaptive::run_of_ghost(std::optional<uint32_t> ticket) const {
  return ticket ? runs_.redeem(*ticket) : kNone;
}

RunId Adaptive::run_of(BlockId block) const {
  if (block == kNone) return kNone;
  if (resident(block)) return resident_runs_[block];
  return run_of_ghost(ghosts_.find(Ghosts::name_of(index_[block])));
}

void Adaptive::prepare(const Stretch& stretch) {
  ghosts_.reserve(kGhostSlotsPerBlock * (capacity_bytes_ / stretch.block_bytes));
  names_.resize(stretch.keys.size());
  for (size_t i = 0; i < names_.size(); ++i) {
    if (resident(stretch.blocks[i])) continue;
    names_[i] = Ghosts::name_of(stretch.group, stretch.keys[i]);
    ghosts_.prefetch(names_[i]);
  }
}

// Full buckets lose ghosts, whose reuse would then go unseen, so the table is kept part empty.
void Adaptive::trim() { runs_.trim(ghosts_.slots() / 5 * 3); }

void Adaptive::requested(const Stretch& stretch) {
  if (stretch.keys_before == 0) {
    runs_.tick();
    requests_since_full_ += requests_since_full_ > 0;
  }
  prepare(stretch);
  leave_old_runs(stretch);
  divide_request(stretch, runs_, segments_, parts_);
  for (const RunSlice& segment : segments_) {
    if (segment.run == kNone) continue;
    runs_.add_resident(segment.run, -segment.resident);
    runs_.remove_blocks(segment.run, segment.blocks, true);
    BlockRun& run = runs_[segment.run];
    if (run.waiting > 0 && stretch.keys_after == 0 && !run.forked) {
      run.forked = true;
      runs_.revalue(segment.run);
    }
  }
  join_new_runs(stretch);
  trim();
}

void Adaptive::leave_old_runs(const Stretch& stretch) {
  segments_.clear();
  for (size_t i = 0; i < stretch.keys.size(); ++i) {
    const BlockId block = stretch.blocks[i];
    RunId run;
    if (resident(block)) {
      drop_leaf(block);
      run = std::exchange(resident_runs_[block], kNone);  // A key may come twice.
    } else {
      run = run_of_ghost(ghosts_.take(names_[i]));
    }
    if (segments_.empty() || segments_.back().run != run) segments_.push_back({run});
    ++segments_.back().blocks;
    segments_.back().resident += resident(block);
  }
}

void Adaptive::join_new_runs(const Stretch& stretch) {
  size_t position = 0;
  for (const Part& part : parts_) {
    const RunId run = runs_.add(part.traits, stretch.block_bytes, stretch.position_bytes);
    runs_[run].ends_prompt = part.ends_prompt;
    runs_[run].awaits_store = true;
    runs_.add_blocks(run, part.blocks);
    uint32_t residents = 0;
    for (const size_t end = position + part.blocks; position < end; ++position) {
      const BlockId block = stretch.blocks[position];
      if (!resident(block)) {
        ghosts_.add(names_[position], runs_.ticket_of(run));
      } else if (resident_runs_[block] == kNone) {
        resident_runs_[block] = run;
        ++residents;
        if (index_[block].evictable()) became_evictable(block);
      }
    }
    runs_.add_resident(run, residents);
  }
}

void Adaptive::offered(const Stretch& stretch, const StoreHints& hints) {
  trim();
  prepare(stretch);
  RunId before = run_of(index_[stretch.blocks[0]].parent);
  StoreHints rest = hints;
  for (size_t i = 0; i < stretch.keys.size(); ++i) {
    if (resident(stretch.blocks[i])) {
      before = resident_runs_[stretch.blocks[i]];
      continue;
    }
    RunId run = run_of_ghost(ghosts_.find(names_[i]));
    if (run == kNone || !runs_[run].awaits_store) {
      if (run != kNone) runs_.remove_blocks(run, 1, false);
      run = run_for_unrequested(stretch, rest, i, before);
      rest.continues = true;
      runs_.add_blocks(run, 1);
      ghosts_.take(names_[i]);
      ghosts_.add(names_[i], runs_.ticket_of(run));
    }
    before = run;
  }
}

RunId Adaptive::run_for_unrequested(const Stretch& stretch, const StoreHints& hints,
                                    size_t position, RunId before) {
  const bool decoded = stretch.keys.size() - position + stretch.keys_after <= hints.decoded_keys;
  const Kind kind = decoded ? Kind::kDecoded : Kind::kStored;
  Traits traits;
  if (before != kNone) {
    const bool joins = hints.continues && runs_.age(before) < kMaxJoinedAge;
    if (joins && runs_[before].traits.kind == kind) return before;
    traits = runs_[before].traits;
    traits.visits = traits.forks = 0;
    traits.passed_over = false;
  } else {
    traits.windowed = !stretch.linked;
    traits.length = size_class(stretch.keys_before + stretch.keys.size() + stretch.keys_after);
  }
  traits.kind = kind;
  traits.task = digest_of(hints.task);
  if (!hints.continues) runs_.tick();
  const RunId run = runs_.add(traits, stretch.block_bytes, stretch.position_bytes);
  runs_[run].ends_prompt = true;
  return run;
}

void Adaptive::labelled(GroupId group, const Hash& key, const Label& label) {
  const uint16_t task = digest_of(label.task);
  const uint8_t reply = std::bit_width(label.reply_tokens);
  auto relabel = [&](RunId run) {
    Traits& traits = runs_[run].traits;
    if (traits.task == task && (traits.reply == reply || reply == 0)) return;
    traits.task = task;
    if (reply > 0) traits.reply = reply;
    runs_.revalue(run);
  };
  BlockId block = index_.find(group, key);
  const RunId last = resident(block) ? resident_runs_[block]
                                     : run_of_ghost(ghosts_.find(Ghosts::name_of(group, key)));
  if (last == kNone) return;
  if (runs_[last].traits.kind != Kind::kDecoded) return runs_.for_each_sibling(last, relabel);
  // A long reply is stored over many requests' time, and so is in several runs.
  for (; resident(block) && runs_[resident_runs_[block]].traits.kind == Kind::kDecoded;
       block = index_[block].parent) {
    relabel(resident_runs_[block]);
  }
}

// Callers expect a store to succeed, so it is declined only where that clearly pays: a large part
// of a prompt would displace blocks that have been reused, and are forecast to earn more.
size_t Adaptive::admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) {
  const size_t count = stretch.keys.size();
  if (requests_since_full_ < kRequestsBeforeDeclining) return count;
  const size_t always = capacity_bytes_ / kAlwaysAdmittedShare / stretch.block_bytes;
  RunId judged = kNone;
  uint64_t needed = 0, room = UINT64_MAX;
  for (size_t i = 0; i + always < count; ++i) {
    if (resident(stretch.blocks[i])) continue;
    needed += stretch.block_bytes;
    const RunId run = run_of_ghost(ghosts_.find(Ghosts::name_of(stretch.group, stretch.keys[i])));
    if (run != kNone && std::exchange(judged, run) != run) {
      room = std::max(room_for(run) + owed_bytes, free_bytes);
    }
    if (needed > room) return i;
  }
  return count;
}

// What is left of the tier beside the blocks that outrank a run, and the head of its own prompt.
uint64_t Adaptive::room_for(RunId run) {
  const float worth = runs_.worth(run);
  uint64_t taken = runs_.reused_bytes_above(worth);
  runs_.for_each_sibling(run, [&](RunId sibling) {
    if (!runs_.is_reused_above(sibling, worth)) taken += runs_.resident_bytes(sibling);
  });
  return capacity_bytes_ - std::min(taken, capacity_bytes_);
}

void Adaptive::added(BlockId block, uint64_t bytes) {
  if (block >= resident_runs_.size()) resident_runs_.resize(index_.id_limit());
  RunId run = run_of_ghost(ghosts_.take(Ghosts::name_of(index_[block])));
  if (run == kNone) {
    // The history is too small to have kept it since its offer.
    const BlockId parent = index_[block].parent;
    const bool follows = resident(parent) && runs_[resident_runs_[parent]].bin == 0;
    run = follows ? resident_runs_[parent] : runs_.add({.kind = Kind::kStored}, bytes, bytes);
    runs_.add_blocks(run, 1);
  }
  resident_runs_[block] = run;
  runs_.add_resident(run, 1);
}

void Adaptive::removed(BlockId block) {
  const RunId run = resident_runs_[block];
  drop_leaf(block);
  runs_[run].awaits_store = false;  // Storing the block again would take a new request.
  ghosts_.add(Ghosts::name_of(index_[block]), runs_.ticket_of(run));
  runs_.add_resident(run, -1);
}

void Adaptive::became_evictable(BlockId block) {
  if (leaves_.contains(block)) return;
  const RunId run = resident_runs_[block];
  leaves_.append(runs_[run].leaves, block);
  if (!runs_.ranked(run)) runs_.rank(run);
}

// The run stays in the ranking, since the block's parent is likely to be its next leaf.
void Adaptive::drop_leaf(BlockId block) {
  if (leaves_.contains(block)) leaves_.remove(runs_[resident_runs_[block]].leaves, block);
}

BlockId Adaptive::victim() {
  requests_since_full_ += requests_since_full_ == 0;
  for (RunId run; (run = runs_.lowest()) != kNone;) {
    const BlockId leaf = runs_[run].leaves.last;
    if (leaf == kNone) {
      runs_.unrank(run);
    } else if (index_[leaf].evictable()) {
      return leaf;
    } else {
      drop_leaf(leaf);
    }
  }
  return kNone;
}

}  // namespace ucmd
