#include "tiering/reader.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kPrefetchShare = 4;       // Of DRAM.
constexpr uint64_t kWarmShare = 2;           // Of DRAM, for one prefix.
constexpr size_t kMaxWarmReads = 1 << 18;    // In a queue. They have no deadline.
constexpr size_t kMaxFreshBlocks = 1 << 15;  // They are swept in one go.
constexpr size_t kReadsPerStep = 1024;
constexpr size_t kMarksPerStep = 1 << 15;
constexpr Duration kFirstRetry = 10ms;  // It doubles, so all the tries take a third of a second.
constexpr uint8_t kMaxTries = 6;

}  // namespace

Reader::Reader(Locations& locations)
    : at_(locations), dram_(locations.dram), queues_(Backends::kIds) {}

uint64_t Reader::prefetch_bytes() const {
  return fresh_.size() < kMaxFreshBlocks ? dram_.capacity_bytes() / kPrefetchShare : 0;
}

size_t Reader::warm_length(const Namespace& space) const {
  uint64_t position_bytes = 0;
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    if (space.spec.groups[group].window == 0)
      position_bytes += dram_.padded(space.group_bytes[group]);
  }
  return dram_.capacity_bytes() / kWarmShare / std::max(position_bytes, 1ul);
}

bool Reader::want(const Namespace& space, size_t group, const Hash& key, const Hash* parent,
                  Urgency urgency, Time now) {
  const BackendId backend = at_.locate(space, group, key);
  if (backend == kNowhere) return false;
  std::deque<PendingRead>& reads = queues_[backend].reads[urgency];
  if (urgency == kWarm && reads.size() >= kMaxWarmReads) return false;
  const GroupId group_id = space.first_group + group;
  if (!at_.backends.is_drive(backend)) at_.stores.keep(group_id, key, now);
  const BlockId block =
      dram_.claim(group_id, key, space.spec.groups[group].window ? nullptr : parent);
  if (block >= marks_.size()) marks_.resize(block + size_t{1});
  Mark& mark = marks_[block];
  mark.for_load |= urgency == kDemand;
  if (mark.reading == backend || mark.queued_on[urgency] == backend) {
    dram_.unclaim(block);
  } else {
    mark.queued_on[urgency] = backend;
    reads.push_back({block, urgency == kWarm ? Time::max() : now + lifetime_});
  }
  return true;
}

bool Reader::coming(BlockId block) const {
  if (block >= marks_.size()) return false;
  const Mark& mark = marks_[block];
  if (mark.reading != kNowhere) return at_.backends[mark.reading].readable;
  return mark.queued_on[kDemand] != kNowhere || mark.queued_on[kWarm] != kNowhere ||
         (mark.queued_on[kPrefetch] != kNowhere && fresh_bytes_ < prefetch_bytes());
}

void Reader::loaded(std::span<const BlockId> blocks, uint32_t shards) {
  for (const BlockId block : fresh_.empty() ? blocks.first(0) : blocks) {
    const auto found = fresh_.find(block);
    if (found == fresh_.end()) continue;
    found->second.begun = true;
    if ((found->second.unloaded -= 1.0 / shards) < 0.5 / kMaxShards) end_freshness(found);
  }
}

Reader::FreshBlocks::iterator Reader::end_freshness(FreshBlocks::iterator block) {
  fresh_bytes_ -= block->second.bytes;
  dram_.unclaim(block->first);
  return fresh_.erase(block);
}

Time Reader::advance(Time now) {
  // In step with the index, or else the first read of a full cache would write them all.
  const size_t marks = std::min(dram_.index().id_limit(), marks_.size() + kMarksPerStep);
  if (marks > marks_.size()) marks_.resize(marks);
  if (now >= next_expiry_) {
    for (auto block = fresh_.begin(); block != fresh_.end();) {
      block = block->second.deadline <= now ? end_freshness(block) : std::next(block);
    }
    next_expiry_ = fresh_.empty() ? Time::max() : now + lifetime_ / 4;
  }
  Time next = next_expiry_;
  for (const BackendId backend : at_.backends.ever_present()) {
    Queue& queue = queues_[backend];
    const auto& prefetches = queue.reads[kPrefetch];
    const size_t before = queue.size();
    // The reads of a backend that cannot be read move to another, or end.
    if (before == 0 ||
        (at_.backends[backend].readable && !at_.backends.can_launch(backend, JobKind::kRead))) {
      continue;
    }
    RunningJob running{JobKind::kRead, backend};
    Job job{.cutoff = at_.namespaces.retention.cutoff()};
    for (const Urgency urgency : {kDemand, kPrefetch, kWarm}) fill(running, job, urgency, now);
    at_.backends.launch(std::move(running), std::move(job), now);
    if (queue.size() < before) next = now;
    if (!prefetches.empty())
      next = std::min(next, std::max(prefetches.front().deadline, queue.retry_at));
    if (now < queue.retry_at) next = std::min(next, queue.retry_at);
  }
  return next;
}

void Reader::fill(RunningJob& running, Job& job, Urgency urgency, Time now) {
  Queue& queue = queues_[running.backend];
  const Backend& backend = at_.backends[running.backend];
  std::deque<PendingRead>& reads = queue.reads[urgency];
  for (size_t step = 0; step < kReadsPerStep && !reads.empty() && now >= queue.retry_at; ++step) {
    const auto [block, deadline] = reads.front();
    if (marks_[block].queued_on[urgency] == running.backend && now < deadline) {
      const uint64_t unloaded =
          fresh_bytes_ + backend.running_bytes[static_cast<size_t>(JobKind::kRead)] + running.bytes;
      const bool over_share = urgency == kPrefetch && unloaded >= prefetch_bytes();
      if (at_.backends.is_full(running) || (over_share && backend.readable)) return;
      if (!add_block(running, job, block, urgency, now)) {
        queue.retry_at = now + 1ms;
        if (urgency == kDemand) return;
      }
    }
    Mark& mark = marks_[block];
    if (mark.queued_on[urgency] == running.backend) mark.queued_on[urgency] = kNowhere;
    if (mark.reading == kNowhere) mark.failures = 0;
    reads.pop_front();
    dram_.unclaim(block);
  }
}

// Returns false if DRAM has no room for it now.
bool Reader::add_block(RunningJob& running, Job& job, BlockId block, Urgency urgency, Time now) {
  const Block target = dram_.index()[block];
  const Namespace* space = at_.namespaces.of_group(target.group);
  if (space == nullptr) return true;
  const size_t group = target.group - space->first_group;
  if (dram_.is_whole(block)) return true;
  if (at_.locate(*space, group, target.hash) != running.backend) {
    want(*space, group, target.hash, nullptr, urgency, now);
    return true;
  }
  if (!(space = at_.stored_by(*space, group, target.hash, running.backend))) {
    at_.stores.remove(target.group, target.hash, running.backend - kFirstStore);
    return true;
  }
  const bool from_drive = at_.backends.is_drive(running.backend);
  const BlockId source = from_drive ? at_.drives->find(*space, group, target.hash) : kNone;
  Hash parent = parent_of(dram_.index(), block);
  if (from_drive && parent == Hash{}) {
    const EntryKey& key = at_.drives->tier.key_of(source);
    dram_.unclaim(dram_.claim(target.group, key));
    parent = key.parent;
  }
  // Making room may end the namespace, so its keys are copied first.
  std::vector<EntryKey> keys;
  for_each_shard(*space, group, target.hash, parent,
                 [&](const EntryKey& key) { keys.push_back(key); });
  auto pages_missing = [&] {
    uint64_t pages = 0;
    for (const EntryKey& key : keys) {
      if (!dram_.serves(block, key.space, key.shard)) pages += dram_.pages_for(key.bytes);
    }
    return pages;
  };
  // It may also spill the shards that DRAM does have, hence the second time.
  if (!dram_.make_room(pages_missing()) || !dram_.make_room(pages_missing())) return false;
  // A block that a lookup wants too would otherwise pass the share that may await loads.
  const bool for_load = urgency != kWarm || marks_[block].queued_on[kDemand] != kNowhere;
  for (const EntryKey& key : keys) {
    const EntryId from =
        from_drive ? at_.drives->tier.entry_of(source, key.space, key.shard) : kNone;
    if (dram_.serves(block, key.space, key.shard) || (from_drive && from == kNone)) continue;
    const EntryId copy =
        dram_.create(key, from_drive ? at_.drives->tier.entries()[from].stamp : Stamp{});
    if (copy == kNone) continue;
    at_.add_move(running, job, {copy, block, from, source});
    Mark& mark = marks_[block];
    mark.for_load = for_load;
    mark.queued_on.fill(kNowhere);
    mark.reading = running.backend;
  }
  return true;
}

void Reader::land(const RunningJob& job, const Outcome& outcome, Time now) {
  BackendCounts& counts = at_.backends[job.backend].counts;
  const bool from_drive = at_.backends.is_drive(job.backend);
  for (const Move& move : job.moves) {
    if (marks_[move.dram_block].reading == job.backend) marks_[move.dram_block].reading = kNowhere;
  }
  for (size_t i = 0; i < job.moves.size(); ++i) {
    const Move& move = job.moves[i];
    Stamp& stamp = dram_.entries()[move.dram_entry].stamp;
    if (!from_drive) stamp = outcome.stamps[i];
    int64_t result = outcome.results[i];
    if (result > 0 && at_.namespaces.retention.refuses(stamp)) result = kMissing;
    const EntryKey key = dram_.entries()[move.dram_entry].key;
    const GroupId group = dram_.index()[move.dram_block].group;
    const Namespace* space = at_.namespaces.find(key.space);
    if (move.purged || space == nullptr || space->first_group + key.group != group) continue;
    if (result > 0) {
      ++counts.read_entries;
      counts.read_bytes += result;
      arrive(move, *space, now);
      if (!from_drive) on_fetched(move.dram_block, now);
    } else if (result == kFailed) {
      retry(job.backend, move, now);
    } else if (!from_drive || at_.drives->tier.entries()[move.drive_entry].published()) {
      counts.damaged_entries += result == kDamagedBytes;
      if (result == kDamagedBytes) at_.namespaces.on_damaged(*space, key.block);
      from_drive ? at_.drives->tier.evict(move.drive_block)
                 : at_.stores.remove(group, key.block, job.backend - kFirstStore);
      // Another backend may have it.
      const Urgency urgency = marks_[move.dram_block].for_load ? kPrefetch : kWarm;
      if ((space = at_.namespaces.of_group(group)))
        want(*space, key.group, key.block, nullptr, urgency, now);
    }
  }
  for (const Move& move : job.moves) {
    if (marks_[move.dram_block].queued_on[kDemand] == kNowhere)
      marks_[move.dram_block].failures = 0;
    at_.end_move(move);
  }
}

void Reader::arrive(const Move& move, const Namespace& space, Time now) {
  if (move.drive_entry != kNone) {
    at_.drives->acquit(move.drive_block);
    at_.drives->tier.count_load();
  }
  const EntryKey& key = dram_.entries()[move.dram_entry].key;
  const uint32_t shards = space.shards_needed[key.group];
  if (!dram_.publish(move.dram_block, move.dram_entry, shards)) return;
  at_.namespaces.entry_added(key, &Namespace::dram);
  if (marks_[move.dram_block].for_load)
    expect_load(move.dram_block, shards, dram_.padded(key.bytes), now);
}

void Reader::expect_load(BlockId block, uint32_t shards, uint64_t bytes, Time now) {
  const auto [fresh, is_new] = fresh_.try_emplace(block);
  if (is_new) dram_.claim(block);
  fresh->second.unloaded = std::min(fresh->second.unloaded + 1.0 / shards, 1.0);
  fresh->second.bytes += bytes;
  fresh->second.deadline = now + lifetime_;
  fresh_bytes_ += bytes;
  next_expiry_ = std::min(next_expiry_, now + lifetime_);
}

// An error says nothing of the bytes, so it deletes nothing.
void Reader::retry(BackendId backend, const Move& move, Time now) {
  Mark& mark = marks_[move.dram_block];
  if (mark.queued_on[kDemand] != kNowhere || !at_.backends[backend].readable) return;
  if (++mark.failures >= kMaxTries) {
    if (move.drive_entry != kNone) at_.drives->suspect(move.drive_block, now);
    return;
  }
  mark.queued_on[kDemand] = backend;
  dram_.claim(move.dram_block);
  queues_[backend].reads[kDemand].push_front({move.dram_block, now + lifetime_});
  queues_[backend].retry_at = now + kFirstRetry * (1 << (mark.failures - 1));
}

}  // namespace ucmd
