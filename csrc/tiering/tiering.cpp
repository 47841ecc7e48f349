#include "tiering/tiering.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kReadAheadShare = 8;  // Of DRAM, for each load.
constexpr size_t kMaxSpillProbes = 1 << 14;

// A load must find its blocks, however short the holds are.
Duration read_lifetime(Duration hold_lifetime) {
  return std::clamp<Duration>(hold_lifetime, 1s, 10s);
}

}  // namespace

Tiering::Tiering(Tier& dram, Namespaces& namespaces, const PinnedPrefixes& pins)
    : at{dram, namespaces, Backends(dram)},
      reader(at),
      writer(at),
      probes(at, reader),
      pins_(pins) {
  reader.on_fetched = [this](BlockId block, Time now) { writer.fetched(block, now); };
  dram.spill = [this] { return spill() || writer.give_way(); };
}

void Tiering::configure(const TieringOptions& options, Duration hold_lifetime) {
  if (options.drives && at.drives) {
    at.drives->tier.resize(*options.drives);
  } else if (options.drives) {
    at.drives = std::make_unique<Drives>(*options.drives, at.backends, at.namespaces);
    at.namespaces.on_renamed = [this](const Namespace& space) {
      at.drives->catalog.renamed(space);
    };
  }
  if (options.drives) at.drives->catalog.set_max_entries(options.max_drive_entries);
  for (BackendId drive = 0; options.drives && drive < options.drives->volumes.size(); ++drive) {
    at.backends.set_present(drive, options.drives->volumes[drive] > 0);
    if (!at.backends[drive].present) at.drives->catalog.drop_changes(drive);
  }
  for (size_t store = 0; store < kMaxStores; ++store) {
    const bool present = options.stores >> store & 1;
    if (at.backends[kFirstStore + store].present && !present) at.stores.clear();
    at.backends.set_present(kFirstStore + store, present);
  }
  writer.follow_backends();
  at.stores.set_lifetime(std::clamp<Duration>(hold_lifetime, 10s, 60s));
  reader.set_lifetime(read_lifetime(hold_lifetime));
  probes.set_deadline(options.probe_deadline);
}

bool Tiering::read_ahead(const Chain& chain, size_t first) {
  const uint64_t block_bytes = at.dram.padded(chain.space.group_bytes[chain.group]);
  const size_t window =
      std::max<uint64_t>(at.dram.capacity_bytes() / kReadAheadShare / block_bytes, 1);
  bool first_is_coming = false;
  for (size_t next = first; next < std::min(chain.keys.size(), first + window); ++next) {
    const BlockId block = at.dram.index().find(chain.group_id(), chain.keys[next]);
    if (chain.is_served(at.dram, block)) continue;
    const Hash* parent = next > 0 ? &chain.keys[next - 1] : chain.parent;
    if (!reader.want(chain.space, chain.group, chain.keys[next], parent, Reader::kDemand,
                     chain.now))
      break;
    first_is_coming |= next == first;
  }
  return first_is_coming;
}

void Tiering::offered(const Chain& chain, size_t count) {
  if (at.backends.drives().empty() || !at.may_move(chain.space)) return;
  Tier& tier = at.drives->tier;
  Lease lease{&tier, kDram};
  while (lease.claims.size() < count) lease.claim_next(chain, kNone);
  tier.policy().offered(chain.stretch(tier, lease.claims), chain.hints());
  tier.policy().used(lease.claims);
  lease.drop_claims();
}

void Tiering::disown_purged() {
  auto may_be_in_stores = [&](const Hash& digest) {
    const Namespace* space = at.namespaces.find(digest);
    return space && !space->is_private;
  };
  if (std::ranges::any_of(at.namespaces.purging, may_be_in_stores) ||
      !at.namespaces.retention.purged_salts.empty()) {
    at.stores.clear();
  }
  for (auto& [id, job] : at.backends.running()) {
    for (Move& move : job.moves) {
      const Entry& entry = at.dram.entries()[move.dram_entry];
      move.purged |= at.namespaces.is_purging(entry.key.space) ||
                     at.namespaces.retention.purges(entry.stamp.salt);
    }
  }
  probes.wake();  // Those of the purged namespaces end.
}

Time Tiering::advance(Time now) {
  nothing_to_spill_ = false;
  const Time next = std::min(probes.advance(now, progressed_), at.stores.expire(now));
  return std::min({next, reader.advance(now), writer.advance(now),
                   at.drives ? at.drives->expire(now) : Time::max()});
}

void Tiering::finish(uint64_t id, Outcome outcome, Time now) {
  const auto job = at.backends.land(id, now);
  if (!job) return;
  if (!job->moves.empty()) {
    outcome.results.resize(job->moves.size(), kFailed);
    outcome.checksums.resize(job->moves.size());
    outcome.stamps.resize(job->moves.size());
  }
  switch (job->kind) {
    case JobKind::kExists:
      probes.land(*job, outcome, now);
      break;
    case JobKind::kTouch:
      writer.touched(*job, now);
      break;
    case JobKind::kRead:
      reader.land(*job, outcome, now);
      break;
    case JobKind::kWrite:
      writer.land(*job, outcome, now);
      break;
  }
  if (job->kind == JobKind::kExists || job->kind == JobKind::kRead) probes.wake();
  progressed_ = true;
}

void Tiering::set_service(BackendId id, bool readable, bool accepts_writes, bool resting) {
  Backend& backend = at.backends[id];
  // What a drive can no longer give, DRAM may still have for the others.
  if (backend.accepts_writes && !accepts_writes && at.backends.is_drive(id)) writer.sweep(id);
  backend.readable = readable;
  backend.accepts_writes = accepts_writes;
  backend.resting = resting;
  probes.wake();
  progressed_ = true;
}

void Tiering::abandon(BackendId backend, Time now) {
  set_service(backend, false, false, false);
  at.backends[backend].jobs.clear();
  std::vector<uint64_t> ids;
  for (const auto& [id, job] : at.backends.running()) {
    if (job.backend == backend) ids.push_back(id);
  }
  for (const uint64_t id : ids) finish(id, {}, now);
}

// When holds, or one long prefix, fill DRAM, a block that a backend has may go, for it is still a
// hit. Only a pinned prefix is promised a place in DRAM.
bool Tiering::spill() {
  if (nothing_to_spill_) return false;
  Tier& dram = at.dram;
  for (size_t probes = std::min(dram.index().id_limit(), kMaxSpillProbes); probes > 0; --probes) {
    spill_at_ = (spill_at_ + 1) % dram.index().id_limit();
    const Block& block = dram.index()[spill_at_];
    if (!block.resident() || reader.awaited(spill_at_) || pins_.covers(spill_at_)) continue;
    bool pinned = false;
    dram.for_each_entry(spill_at_, [&](EntryId id) { pinned |= dram.entries()[id].pins > 0; });
    const Namespace& space = *at.namespaces.of_group(block.group);
    if (pinned || at.locate(space, block.group - space.first_group, block.hash) == kNowhere)
      continue;
    dram.evict(spill_at_);
    reader.let_go(spill_at_);
    return true;
  }
  nothing_to_spill_ = true;
  return false;
}

}  // namespace ucmd
