#include "cache/cache.h"

#include <algorithm>
#include <bit>

#include "cache/grant_builder.h"

namespace ucmd {
namespace {

constexpr size_t kMaxOpenNamespaces = 1 << 14;  // Per attachment, like the next.
constexpr size_t kMaxGrants = 256;

}  // namespace

uint64_t Attachment::pinned_bytes(Place place) const {
  uint64_t bytes = 0;
  for (const auto& [grant_id, grant] : grants) {
    for (const Lease& lease : grant.leases) bytes += lease.place == place ? lease.pinned_bytes : 0;
  }
  return bytes;
}

Cache::Cache(const CacheOptions& options)
    : tiers_{std::make_unique<Tier>(options.dram)},
      namespaces_(dram().entries()),
      pins_(dram(), namespaces_),
      adoption_(dram(), namespaces_, pins_),
      holds_(dram()),
      matcher_(dram(), nullptr),
      requests_(dram(), pins_),
      grant_lifetime_(options.grant_lifetime) {
  dram().on_withdraw = [this](const Block& block, const Entry& entry) {
    if (tiering_) tiering_->writer.withdrawn(block);
    namespaces_.entry_removed(entry.key, &Namespace::dram);
    for (uint32_t pools = serving_pools_; pools != 0; pools &= pools - 1) {
      Tier& pool = *tiers_[std::countr_zero(pools)];
      const BlockId copy = pool.index().find(block.group, block.hash);
      if (copy != kNone) pool.evict(copy);
    }
  };
  retirement_.add_tier(dram(), &Namespace::dram);
  dram().on_victim = [this](BlockId victim) { follow_eviction(victim); };
  namespaces_.on_regrouped = std::bind_front(&Cache::regroup, this);
  requests_.count = [this](const Hash& space, const LookupCounts& counts) {
    count_lookup(space, counts);
  };
  configure(options.settings);
}

// It reads every index in one go, but only once in the life of what ucmd 0.1 stored.
void Cache::regroup(const Namespace& space, GroupId old_first_group) {
  for (auto& [id, client] : attachments_) {
    for (auto& [grant_id, grant] : client.grants) {
      if (grant.space == &space) grant.go_stale();
    }
  }
  auto move_in = [&](Tier& tier) {
    tier.regroup(old_first_group, space.first_group, space.spec.groups.size());
  };
  for (const auto& tier : tiers_) {
    if (tier) move_in(*tier);
  }
  if (drives()) move_in(drives()->tier);
}

// Leaves nothing behind that only the victim made useful.
void Cache::follow_eviction(BlockId victim) {
  if (!any_parts_) return;
  const EntryKey key = dram().key_of(victim);
  const Namespace& space = namespaces_.of(key);
  const auto& groups = space.spec.groups;
  if (groups[key.group].window > 0) return;
  if (drives() && drives()->find(space, key.group, key.block) != kNone) return;
  if (!dram().is_whole(victim)) requests_.lost_shards(space, key.block);
  // Any hit that could use a window's block needs the block of full attention with the same key.
  for (size_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window == 0) continue;
    const BlockId block = dram().index().find(space.first_group + group, key.block);
    if (block != kNone && dram().index()[block].evictable()) dram().evict(block);
  }
}

Attachment& Cache::attach(AttachmentId id, Owners owner) {
  Attachment& client = attachments_[id];
  client.id = id;
  client.owner = owner;
  return client;
}

void Cache::detach(AttachmentId id) {
  Attachment& client = attachments_.at(id);
  for (auto& [grant_id, grant] : client.grants) grant.truncate(0);
  holds_.drop_owned_by(id);
  for (Namespace* space : client.spaces) {
    if (space) retirement_.left(*space);
  }
  for (Namespace* space : client.closing) retirement_.left(*space);
  retirement_.close_some();
  attachments_.erase(id);
}

uint32_t Cache::open(Attachment& client, NamespaceSpec spec) {
  std::vector<uint32_t>& free_ids = client.free_space_ids;
  if (free_ids.empty()) {
    if (client.spaces.size() == kMaxOpenNamespaces) throw ProtocolError("too many namespaces");
    free_ids.push_back(client.spaces.size());
    client.spaces.push_back(nullptr);
  }
  any_parts_ |= has_parts(spec);
  const uint32_t id = free_ids.back();
  client.spaces[id] = &namespaces_.open(std::move(spec));
  free_ids.pop_back();
  retirement_.entered(*client.spaces[id]);
  return id;
}

void Cache::close(Attachment& client, const Request& request) {
  Namespace& space = space_of(client, request);
  // Once is enough to keep it, and bounds the list.
  std::ranges::count(client.closing, &space) > 0 ? retirement_.left(space)
                                                 : client.closing.push_back(&space);
  client.spaces[request.space] = nullptr;
  client.free_space_ids.push_back(request.space);
  finish_closing(client);
}

void Cache::finish_closing(Attachment& client) {
  std::erase_if(client.closing, [&](Namespace* space) {
    auto names_it = [&](const auto& grant) { return grant.second.space == space; };
    if (std::ranges::any_of(client.grants, names_it)) return false;
    retirement_.left(*space);
    return true;
  });
}

Namespace& Cache::space_of(const Attachment& client, const Request& request) {
  if (request.space >= client.spaces.size() || client.spaces[request.space] == nullptr) {
    throw ProtocolError("a namespace is not open");
  }
  return *client.spaces[request.space];
}

// The client or the namespace may have gone since the lookup.
void Cache::count_lookup(const Hash& digest, const LookupCounts& counts) {
  const auto client = attachments_.find(counts.client);
  Namespace* space = namespaces_.find(digest);
  for (Traffic* traffic :
       {&traffic_, client != attachments_.end() ? &client->second.traffic : nullptr,
        space ? &space->traffic : nullptr}) {
    if (traffic == nullptr) continue;
    ++(counts.handoff ? traffic->handoffs : traffic->lookups);
    if (counts.handoff) continue;
    traffic->engine_blocks += counts.engine_blocks;
    traffic->requested_blocks += counts.requested_blocks;
    traffic->hit_blocks += counts.hit_blocks;
    for (size_t cause = 0; cause < kMissCauses; ++cause)
      traffic->misses[cause] += counts.misses[cause];
  }
}

void Cache::record_match(Attachment& client, Namespace& space, const Request& request,
                         std::span<const Hash> keys, OpenRequest* open, Time now) {
  const auto wanted = keys.subspan(matcher_.start());
  const uint32_t longest = matcher_.longest();
  const bool named = open && open->named;
  if (named ? open->lookups == 1 || open->uncounted : !(request.flags & kUncounted)) {
    const bool late = has_stores() && tiering_->probes.awaited_in_vain(space, wanted);
    const LookupCounts counts{
        client.id,
        matcher_.start(),
        static_cast<uint32_t>(wanted.size()),
        longest,
        misses_ ? misses_->explain(space, wanted.subspan(longest), late) : MissCounts{},
        (request.flags & kHandoff) != 0};
    if (named) {
      (open->lookups == 1 ? open->uncounted : open->later_answer) = counts;
    } else {
      count_lookup(space.spec.digest, counts);
    }
  }
  const auto below = tiering_ ? matcher_.use_below(space, keys, tiering_->reader, now)
                              : std::span<const BlockId>();
  const auto hits = matcher_.use(space);
  if (longest > 0) {
    holds_.add(hits, below, request.flags & kHoldUntilUsed ? client.id : kNone, now);
    if (has_stores()) tiering_->writer.hit(hits, now);
  }
  if (has_stores() && !(request.flags & kUncounted)) {
    tiering_->probes.looked_up(space, keys, matcher_.start(), longest == wanted.size(), now);
  }
}

std::vector<std::byte> Cache::slices_of(Attachment& client, const Request& request) {
  const Namespace* source = namespaces_.find(request.source);
  if (source == nullptr || source->family != space_of(client, request).family) return {};
  return NamespaceSpec{source->spec.digest, source->spec.groups, source->slices}.pack();
}

Reply Cache::grant(Attachment& client, const Request& request, std::span<const Hash> keys, Time now,
                   std::vector<Placement>& placements, Hash* source) {
  Namespace& space = space_of(client, request);
  Chain chain{space,
              request.group,
              request.shard,
              keys,
              request.flags & kHasParent ? &request.parent : nullptr,
              request,
              now};
  const auto& groups = space.spec.groups;
  if (request.group >= groups.size() || request.shard >= groups[0].shard_bytes.size() ||
      chain.block_bytes() == 0) {
    throw ProtocolError("the namespace has no such group or shard");
  }
  if (keys.empty() || keys.size() > kMaxGrantBlocks) throw ProtocolError("a bad number of keys");
  if (request.home_pool >= kMaxPlaces) throw ProtocolError("no such pool");
  if (client.grants.contains(request.id)) throw ProtocolError("a grant id is in use");
  placements.clear();
  if (client.grants.size() == kMaxGrants) return {Verdict::kBusy};

  const bool storing = request.op == Op::kReserve;
  if (storing && is_purging(space, request.salt)) return {Verdict::kEnd};
  evict_expired(space, keys);
  const bool durable = storing && request.flags & kDurable;
  if (durable && tiering_ && tiering_->writer.overloaded()) return {Verdict::kPending};

  std::vector<Lease> reachable{{&dram(), kDram, client.owner}};
  for (uint32_t pools = request.readable_pools & serving_pools_; pools != 0; pools &= pools - 1) {
    const Place place = std::countr_zero(pools);
    const auto at = place == request.home_pool ? reachable.begin() + 1 : reachable.end();
    reachable.insert(at, {tiers_[place].get(), place});
  }
  Grant grant{.storing = storing,
              .durable = durable,
              .essential = (request.flags & kEssential) != 0,
              .salt = request.salt,
              .block_bytes = chain.block_bytes(),
              .space = &space,
              .group = request.group,
              .shard = request.shard,
              .began = now,
              .deadline = now + grant_lifetime_};
  if (storing) grant.admission = requests_.admit(chain);
  chain.continues = grant.admission.continues;
  GrantBuilder builder(client, request, chain, std::move(reachable), grant);
  Verdict verdict = grant.storing ? builder.reserve(drives()) : builder.acquire();
  if (verdict == Verdict::kOtherSource) {
    if (source) *source = builder.other_source();
    return {verdict};
  }
  const uint32_t built = grant.count;
  grant.describe(placements);
  if (grant.count < built) verdict = grant.count > 0 ? Verdict::kMore : Verdict::kEnd;
  if (tiering_) verdict = consult_tiering(chain, grant, verdict);
  for (Traffic* traffic : books(client, space)) {
    traffic->searched_blocks += keys.size();
    traffic->declined_stores += storing && verdict == Verdict::kEnd;
  }
  if (!storing) {
    grant.saved_blocks = chain.saved_by(grant.count);
    requests_.loading(chain, grant, client.load_is_request);
  }

  const Reply reply{verdict, grant.count};
  if (grant.count > 0) {
    // Other shards may have yet to load, so no one shard's transfer uses a hold up.
    if (groups[0].shard_bytes.size() == 1) holds_.transferred(client.id, grant.leases[0].claims);
    next_stale_grant_ = std::min(next_stale_grant_, grant.deadline);
    client.grants.emplace(request.id, std::move(grant));
  }
  return reply;
}

Verdict Cache::consult_tiering(const Chain& chain, const Grant& grant, Verdict verdict) {
  bool pending;
  if (grant.storing) {
    if (grant.count > 0) tiering_->offered(chain, grant.count);
    // What is being written can be evicted soon.
    pending = grant.durable && grant.count < grant.admission.keys && tiering_->writer.draining() &&
              grant.block_bytes <= dram().capacity_bytes();
  } else {
    tiering_->reader.loaded(grant.leases[0].claims, chain.space.shards_needed[chain.group]);
    pending = tiering_->read_ahead(chain, grant.count);
  }
  return verdict == Verdict::kEnd && pending ? Verdict::kPending : verdict;
}

Reply Cache::commit(Attachment& client, const Request& request, Time now) {
  const auto found = client.grants.find(request.id);
  if (found == client.grants.end()) throw ProtocolError("no such grant");
  Grant& grant = found->second;
  if (misses_ && client.counted)
    (grant.storing ? latencies_.store : latencies_.load).add(now - grant.began);
  if (!grant.storing) {
    for (Traffic* traffic : books(client, *grant.space)) {
      traffic->loaded_blocks += grant.count;
      traffic->loaded_bytes += uint64_t{grant.count} * grant.block_bytes;
      traffic->saved_tokens += uint64_t{grant.saved_blocks} * grant.space->block_tokens;
    }
  }
  if (!requests_.reachable(grant)) grant.truncate(0);
  const Reply reply =
      grant.stale() ? Reply{} : Reply{.count = grant.count, .present = publish(client, grant)};
  requests_.stored(grant, now);
  if (tiering_ && grant.storing)
    tiering_->writer.stored(grant.leases[0].claims, grant.durable, now);
  release(client, request.id);
  return reply;
}

uint32_t Cache::publish(Attachment& client, Grant& grant) {
  // Where another writer came first, this one's bytes must not reach a pool either.
  std::vector<bool> lost(grant.count);
  uint32_t stored = 0;
  for (const Lease& lease : grant.leases) {
    for (const Lease::Pin& pin : lease.pins) {
      if (const size_t later = pin.position + 8; pin.writing && later < lease.claims.size()) {
        lease.tier->policy().prefetch(lease.claims[later]);
        if (misses_) misses_->prefetch(lease.tier->index()[lease.claims[later]].hash);
      }
      if (!pin.writing) {
        if (client.counted) lease.tier->count_load();
      } else if (lease.place != kDram) {
        const bool serving = serving_pools_ >> lease.place & 1;
        // DRAM may have been purged of the block meanwhile.
        const bool in_dram = dram().serves(grant.leases[0].claims[pin.position],
                                           grant.space->spec.digest, grant.shard);
        if (serving && in_dram && !lost[pin.position]) {
          lease.tier->publish(lease.claims[pin.position], pin.entry, 0);
        }
      } else if (dram().publish(lease.claims[pin.position], pin.entry,
                                grant.space->shards_needed[grant.group])) {
        namespaces_.entry_added(dram().entries()[pin.entry].key, &Namespace::dram);
        ++stored;
      } else {
        lost[pin.position] = true;
      }
    }
    lease.tier->policy().used(lease.claims);
  }
  for (Traffic* traffic : books(client, *grant.space)) {
    traffic->stored_blocks += stored;
    traffic->stored_bytes += uint64_t{stored} * grant.block_bytes;
    traffic->essential_blocks += grant.essential ? stored : 0;
  }
  return stored;
}

void Cache::release(Attachment& client, uint64_t grant_id) {
  if (auto grant = client.grants.extract(grant_id)) grant.mapped().truncate(0);
  if (!client.closing.empty()) finish_closing(client);
}

void Cache::begin_purge(std::span<const Hash> digests, std::span<const uint64_t> salts) {
  std::ranges::copy(salts, std::back_inserter(namespaces_.retention.purged_salts));
  for (const Hash& digest : digests) namespaces_.begin_purge(digest);
  pins_.end_purged();
  for (auto& [id, client] : attachments_) {
    for (auto& [grant_id, grant] : client.grants) {
      if (grant.storing && is_purging(*grant.space, grant.salt)) grant.go_stale();
    }
  }
}

Time Cache::expire(Time now) {
  if (now >= next_stale_grant_) {
    next_stale_grant_ = Time::max();
    for (auto& [id, client] : attachments_) {
      for (auto& [grant_id, grant] : client.grants) {
        if (grant.deadline <= now) grant.go_stale();
        next_stale_grant_ = std::min(next_stale_grant_, grant.deadline);
      }
    }
  }
  return std::min({next_stale_grant_, holds_.expire(now), requests_.expire(now), pins_.expire(now),
                   tiering_ ? tiering_->advance(now) : Time::max()});
}

void Cache::diagnose() {
  misses_ = std::make_unique<Misses>(dram(), drives());
  requests_.misses = misses_.get();
  namespaces_.on_added = std::bind_front(&Misses::stored, misses_.get());
  namespaces_.on_damaged = std::bind_front(&Misses::damaged, misses_.get());
}

void Cache::add_pool(Place place, const TierOptions& options) {
  if (place == kDram || place >= kMaxPlaces || tiers_[place]) {
    throw std::invalid_argument("that place is taken or out of range");
  }
  tiers_[place] = std::make_unique<Tier>(options);
  serving_pools_ |= 1u << place;
}

void Cache::disable_pool(Place place) {
  if (tier(place) != nullptr) serving_pools_ &= ~(1u << place);
}

}  // namespace ucmd
