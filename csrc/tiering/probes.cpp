#include "tiering/probes.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxRunning = 256;
constexpr size_t kMaxRunningKeys = 4 << 20;
constexpr size_t kMaxProbes = 4096;
constexpr size_t kKeysBefore = 128;  // A store that packs blocks finds a pack by its first.
constexpr size_t kFirstRoundBlocks =
    8;  // Most probes find nothing, so the first question is short.
constexpr size_t kMaxRoundEntries = 2048;
constexpr size_t kScannedPerStep = 4096;
constexpr size_t kStepsPerTurn = 2;
constexpr size_t kMaxPrefetched = 8192;
// A store that has all that was asked for waits this long for those that come before it.
constexpr Duration kPrecedence = 100ms;
// An answer serves everyone who was polling for it, but is soon out of date.
constexpr Duration kLinger = 100ms;
constexpr Duration kPollInterval = 5s;  // At most. An engine polls between its steps.

uint64_t id_of(const Namespace& space, std::span<const Hash> wanted) {
  return scramble(wanted.back(), space.first_group) + wanted.size();
}

size_t longest_window(const Namespace& space) {
  return std::ranges::max(space.spec.groups, {}, &GroupSpec::window).window;
}

}  // namespace

StoreIndex::Stores Probes::readable_stores() const {
  StoreIndex::Stores stores = 0;
  for (const BackendId store : at_.backends.stores()) {
    stores |= at_.backends[store].readable << (store - kFirstStore);
  }
  return stores;
}

Probes::Probe* Probes::find_or_start(const Namespace& space, std::span<const Hash> keys,
                                     size_t start, bool complete, bool for_load, Time now) {
  if (start == keys.size()) return nullptr;
  const uint64_t id = id_of(space, keys.subspan(start));
  if (const auto found = probes_.find(id); found != probes_.end()) {
    Probe& probe = found->second;
    probe.for_load |= for_load;
    // One that was late is remembered until the lookup that it was for has counted its misses.
    const Time forget_at = now + (probe.overdue ? 5 : 1) * kLinger;
    if (probe.phase == Phase::kEnded) probe.forget_at = std::min(probe.forget_at, forget_at);
    next_look_ = std::min(next_look_, probe.forget_at);
    return &probe;
  }
  if (complete || !at_.may_move(space) || readable_stores() == 0 || running_ == kMaxRunning ||
      running_keys_ >= kMaxRunningKeys || probes_.size() == kMaxProbes) {
    return nullptr;
  }
  const size_t before = std::min(start, kKeysBefore);
  keys = keys.subspan(start - before);
  ++running_;
  running_keys_ += keys.size();
  next_look_ = Time::min();
  return &(probes_[id] = {.space = space.spec.digest,
                          .first_group = space.first_group,
                          .keys = {keys.begin(), keys.end()},
                          .start = before,
                          .end = keys.size(),
                          .deadline = now + deadline_,
                          .cursor = before,
                          .round_blocks = kFirstRoundBlocks,
                          .for_load = for_load});
}

bool Probes::poll(const Namespace& space, std::span<const Hash> keys, size_t start, bool complete,
                  uint16_t flags, Time now) {
  if (flags & kAfresh && !complete && start < keys.size()) {
    // One that was late stays, so that a slow store does not cost the same prompt two waits.
    const auto old = probes_.find(id_of(space, keys.subspan(start)));
    if (old != probes_.end() && old->second.phase == Phase::kEnded && !old->second.overdue)
      probes_.erase(old);
  }
  Probe* probe = find_or_start(space, keys, start, complete, !(flags & kNoLoad), now);
  if (probe == nullptr || probe->phase == Phase::kEnded) return false;
  probe->overdue |= now >= probe->deadline;
  return probe->polled = now < probe->deadline;
}

bool Probes::awaited_in_vain(const Namespace& space, std::span<const Hash> wanted) const {
  const auto found = wanted.empty() ? probes_.end() : probes_.find(id_of(space, wanted));
  return found != probes_.end() && found->second.overdue;
}

Time Probes::advance(Time now, bool& ended) {
  if (now < next_look_) return next_look_;
  next_look_ = Time::max();
  std::erase_if(probes_, [&](const auto& each) { return each.second.forget_at <= now; });
  size_t steps = 0;
  for (auto& [id, probe] : probes_) {
    if (probe.phase != Phase::kEnded) {
      const Namespace* space = at_.namespaces.find(probe.space);
      if (space && space->first_group == probe.first_group && at_.may_move(*space)) {
        const Time next = steps < kStepsPerTurn ? step(id, probe, *space, now) : now;
        steps += next == now;
        next_look_ = std::min(next_look_, next);
        if (probe.phase != Phase::kEnded) continue;
      }
      ended = true;
      --running_;
      running_keys_ -= probe.keys.size();
      // Whoever polled must find it ended, and not start another.
      const Time forget_at = now + (probe.polled ? kPollInterval : kLinger);
      probe = {.phase = Phase::kEnded, .forget_at = forget_at, .overdue = probe.overdue};
    }
    next_look_ = std::min(next_look_, std::max(probe.forget_at, now + kLinger / 8));
  }
  return next_look_;
}

bool Probes::missing(const Probe& probe, const Namespace& space, Question block, Time now) {
  const GroupId group = space.first_group + block.group;
  const Hash& key = probe.keys[block.position];
  if (at_.dram.is_whole(at_.dram.index().find(group, key))) return false;
  at_.stores.keep(group, key, now);
  return at_.locate(space, block.group, key) == kNowhere;
}

// Takes a probe a little further. Returns when it can go on if no job lands first.
Time Probes::step(uint64_t id, Probe& probe, const Namespace& space, Time now) {
  if (probe.phase == Phase::kReading) {
    for (; !probe.asked.empty(); probe.asked.pop_back()) {
      const auto [group, position] = probe.asked.back();
      const BlockId block = at_.dram.index().find(space.first_group + group, probe.keys[position]);
      if (reader_.coming(block)) return now + 10ms;
    }
    probe.phase = Phase::kEnded;
    return now;
  }
  probe.overdue |= probe.polled && (probe.unanswered & ~readable_stores()) != 0;
  const bool waiting = (probe.unanswered &= readable_stores()) != 0;
  if (waiting && now < probe.asked_at + kPrecedence) return probe.asked_at + kPrecedence;
  const auto gap = std::ranges::find_if(
      probe.asked, [&](Question block) { return missing(probe, space, block, now); });
  if (waiting && gap != probe.asked.end()) return Time::max();
  if (probe.phase == Phase::kFullGroups && gap != probe.asked.end()) probe.end = gap->position;
  probe.asked.clear();
  probe.unanswered = 0;
  if (probe.phase == Phase::kFullGroups) {
    choose_from_full_groups(probe, space, now);
  } else {
    choose_from_windows(probe, space, now);
  }
  if (probe.phase == Phase::kReading) {
    prefetch(probe, space, now);
  } else if (!probe.asked.empty()) {
    ask(id, probe, space, now);
  }
  return now;
}

// A prefix needs every block of these, so the first that nobody has ends it.
void Probes::choose_from_full_groups(Probe& probe, const Namespace& space, Time now) {
  if (probe.group == space.spec.groups.size()) {
    probe.phase = space.spec.windowed() ? Phase::kWindows : Phase::kReading;
    probe.cursor = probe.end;
    probe.round_blocks = longest_window(space) + kFirstRoundBlocks;
  } else if (space.spec.groups[probe.group].window > 0 || probe.cursor >= probe.end) {
    ++probe.group;
    probe.cursor = probe.start;
  } else {
    const size_t most =
        std::min(probe.round_blocks, kMaxRoundEntries / space.shards_needed[probe.group]);
    const size_t end = std::min(probe.end, probe.cursor + kScannedPerStep);
    for (; probe.cursor < end && probe.asked.size() < most; ++probe.cursor) {
      const Question block{static_cast<uint16_t>(probe.group), static_cast<uint32_t>(probe.cursor)};
      if (missing(probe, space, block, now)) probe.asked.push_back(block);
    }
    if (!probe.asked.empty()) probe.round_blocks = kMaxRoundEntries;
  }
}

// Works back from the end, until what is known has a usable length with all its windows in it.
void Probes::choose_from_windows(Probe& probe, const Namespace& space, Time now) {
  const size_t window = longest_window(space);
  const auto known = std::span(probe.keys).first(probe.end).subspan(probe.cursor);
  if (probe.cursor == probe.start ||
      (known.size() >= window && matcher_.run(space, known, {}) >= window)) {
    probe.phase = Phase::kReading;
    return;
  }
  probe.end = std::min(probe.end, probe.cursor + window - 1);
  const size_t position_entries =
      space.spec.groups.size() * space.spec.groups[0].shard_bytes.size();
  const size_t count =
      std::min({probe.round_blocks, std::max<size_t>(kMaxRoundEntries / position_entries, 1),
                probe.cursor - probe.start});
  probe.cursor -= count;
  probe.round_blocks = std::min(4 * probe.round_blocks, kMaxRoundEntries);
  for (uint16_t group = 0; group < space.spec.groups.size(); ++group) {
    if (space.spec.groups[group].window == 0) continue;
    for (uint32_t position = probe.cursor; position < probe.cursor + count; ++position) {
      if (missing(probe, space, {group, position}, now)) probe.asked.push_back({group, position});
    }
  }
}

void Probes::ask(uint64_t id, Probe& probe, const Namespace& space, Time now) {
  Job job;
  for (const auto [group, position] : probe.asked) {
    for_each_shard(space, group, probe.keys[position], position ? probe.keys[position - 1] : Hash{},
                   [&](const EntryKey& key) { job.entries.push_back(key); });
  }
  const auto leading = std::span(probe.keys).first(probe.asked[0].position);
  job.introduce(space);
  job.leading = probe.phase == Phase::kFullGroups;
  job.before.assign(leading.end() - std::min(leading.size(), kKeysBefore), leading.end());
  probe.round = ++rounds_;
  probe.asked_at = now;
  for (const BackendId store : at_.backends.stores()) {
    if (!at_.backends.can_launch(store, JobKind::kExists)) continue;
    probe.unanswered |= 1 << (store - kFirstStore);
    at_.backends.launch(
        {.kind = JobKind::kExists, .backend = store, .subject = id, .round = probe.round}, job,
        now);
  }
}

void Probes::land(const RunningJob& job, const Outcome& outcome, Time now) {
  const auto found = probes_.find(job.subject);
  if (found == probes_.end()) return;
  Probe& probe = found->second;
  const size_t store = job.backend - kFirstStore;
  if (probe.round != job.round || !(probe.unanswered >> store & 1)) return;
  probe.unanswered &= ~(1 << store);
  Namespace* space = at_.namespaces.find(probe.space);
  if (space == nullptr || space->first_group != probe.first_group || !at_.may_move(*space)) return;
  std::vector<Namespace*> sources{&at_.namespaces.open(space->spec)};
  for (const NamespaceSpec& spec : outcome.siblings) {
    const Namespace* known = at_.namespaces.find(spec.digest);
    const bool agrees = known == nullptr || known->spec.groups == spec.groups;
    sources.push_back(agrees ? &at_.namespaces.open(spec) : nullptr);
  }
  auto results = std::span(outcome.results);
  for (const auto [group, position] : probe.asked) {
    const size_t shards = space->shards_needed[group];
    if (results.size() < shards) break;
    const size_t number = std::ranges::min(results.first(shards)) - 1;
    Namespace* source = number < sources.size() ? sources[number] : nullptr;
    if (source && source->family == space->family) {
      at_.stores.add(job.subject, space->first_group + group, probe.keys[position], store,
                     source->serial, now);
      at_.remember_shared(*source);
    }
    results = results.subspan(shards);
  }
  for (Namespace* source : sources) {
    if (source) at_.namespaces.close(*source);
  }
}

// As much as may be prefetched, and evenly over the groups. A load brings in the rest.
void Probes::prefetch(Probe& probe, const Namespace& space, Time now) {
  const size_t groups = space.spec.groups.size();
  const size_t first = space.spec.windowed() ? probe.cursor : probe.start;
  const auto known = std::span(probe.keys).first(probe.end).subspan(first);
  const size_t end = space.spec.windowed() ? first + matcher_.run(space, known, {}) : probe.end;
  std::vector<BlockId> present;
  for (uint16_t group = 0; group < groups; ++group) {
    const size_t begin = probe.start + window_start(space.spec.groups[group], end - probe.start);
    if (!probe.for_load) {
      warm(probe, space, group, begin, end, now);
      continue;
    }
    const size_t most = std::min<uint64_t>(kMaxPrefetched / groups,
                                           reader_.prefetch_bytes() / space.group_bytes[group] + 1);
    for (size_t at = begin, count = 0; at < end && count < most; ++at) {
      const Hash& key = probe.keys[at];
      const BlockId block = at_.dram.index().find(space.first_group + group, key);
      if (at_.dram.is_whole(block)) {
        // The stores were not asked for it, so the rest must not push it out of DRAM.
        if (space.spec.groups[group].window > 0 || at + 1 == end) present.push_back(block);
        continue;
      }
      if (!reader_.want(space, group, key, at ? &probe.keys[at - 1] : nullptr, Reader::kPrefetch,
                        now))
        break;
      ++count;
      if (!at_.backends.is_drive(at_.locate(space, group, key)))
        probe.asked.push_back({group, static_cast<uint32_t>(at)});
    }
  }
  if (probe.asked.empty()) return;
  for (const BlockId block : present) {
    reader_.expect_load(block, at_.dram.index()[block].shards, 0, now);
  }
}

void Probes::warm(const Probe& probe, const Namespace& space, size_t group, size_t begin,
                  size_t end, Time now) {
  if (space.spec.groups[group].window == 0) end = std::min(end, reader_.warm_length(space));
  for (size_t at = begin; at < end; ++at) {
    const Hash& key = probe.keys[at];
    if (at_.dram.is_whole(at_.dram.index().find(space.first_group + group, key))) continue;
    reader_.want(space, group, key, at ? &probe.keys[at - 1] : nullptr, Reader::kWarm, now);
  }
}

}  // namespace ucmd
