#include "cache/requests.h"

#include <algorithm>

namespace ucmd {
namespace {

// Bounds the work of a lookup that misses. To the policy, keys past these were not requested.
constexpr size_t kMaxMissedKeys = 16384;
constexpr uint64_t kRememberedEnds = 1 << 16;
// A client may try a store again with no new lookup, so a refusal does not stand for ever.
constexpr std::chrono::seconds kRefusalLifetime{60};
// A request is waited for as long as a hold lasts, but a prefill step may outlast a short hold.
constexpr std::chrono::seconds kLeastPatience{5};

// A lookup that names no request is known by its last key.
uint64_t id_of(const Namespace& space, const Request& message, std::span<const Hash> keys) {
  return 1 | (message.id != 0 ? name_in(space, Hash{message.id, 0}, Purpose::kChosenId)
                              : name_in(space, keys.back(), Purpose::kKeyAsId));
}

// Whether these keys are the request's prompt, or that and more, as after a preemption.
bool extends_prompt(const OpenRequest& request, std::span<const Hash> keys) {
  return keys.size() >= request.prompt_end() &&
         keys[request.prompt_end() - 1] == request.keys[request.prompt_keys - 1];
}

}  // namespace

Requests::Requests(Tier& dram, const PinnedPrefixes& pins)
    : dram_(dram),
      pins_(pins),
      table_(dram.pages().total_pages()),
      protection_(dram, table_, patience_),
      ends_(8 * kRememberedEnds) {
  ends_.reserve(kRememberedEnds);
  table_.on_forget = [this](OpenRequest& request) {
    count_lookup(request);
    protection_.drop(request);
  };
  dram.give_way = [this] { return protection_.give_way(); };
}

void Requests::set_hold_lifetime(Duration lifetime) {
  patience_ = std::max<Duration>(lifetime, kLeastPatience);
}

OpenRequest* Requests::looked_up(const Namespace& space, const Request& message,
                                 std::span<const Hash> keys, const Matcher& matcher, Time now) {
  if (keys.empty()) return nullptr;
  const size_t start = matcher.start(), longest = matcher.longest();
  if (message.flags & kUncounted) {
    if (longest == 0 || begin_load(space, keys.front(), keys.back())) return nullptr;
    const BlockId last = matcher.hits(0).back();
    if (last != kNone && dram_.index()[last].claims > 0) return nullptr;  // A lookup holds it.
  }
  const uint64_t id = id_of(space, message, keys);
  OpenRequest* request = table_.by_id(id);
  const bool repeated =
      request && (request->named ? !request->ended && extends_prompt(*request, keys)
                                 : !request->begun && now - request->active_at <= patience_);
  if (repeated) {
    table_.touch(*request);
  } else {
    const size_t first = std::min<size_t>(matcher.present(), keys.size() - 1);
    recorder_.requested(space, id, keys, start, matcher.limit(), text_of(message.task), now);
    keys = keys.first(std::min(keys.size(), std::max(first, start + longest) + kMaxMissedKeys));
    const auto missed = keys.subspan(first, std::min(keys.size() - first, kMaxMissedKeys));
    table_.fit(dram_.pages().total_pages());
    request = &table_.open(space, id, first, missed);
    request->named = message.id != 0;
    if (matcher.present() > 0) remember_end(space, keys[matcher.present() - 1]);

    for (size_t group = 0; group < space.spec.groups.size(); ++group) {
      if (space.spec.groups[group].window == 0) {
        announce(space, group, keys, matcher.prefix(group), now);
      } else {
        announce_windows(space, group, keys, matcher, now);
      }
    }
    if (request->named) {
      request->task = message.task;
      label(space, *request);
    }
  }
  if (message.flags & kUncounted) {
    request->begun = true;
  } else if (longest > 0) {
    table_.expect_load(space, *request, keys.subspan(start, longest));
  }
  ++request->lookups;
  request->active_at = now;
  return request;
}

void Requests::announce(const Namespace& space, size_t group, std::span<const Hash> keys,
                        std::span<const BlockId> known, Time now) {
  const GroupId group_id = space.first_group + group;
  blocks_.assign(known.begin(), known.end());
  blocks_.resize(keys.size());
  dram_.index().find_many(group_id, keys.subspan(known.size()),
                          std::span(blocks_).subspan(known.size()));
  const Stretch stretch{.group = group_id,
                        .linked = space.spec.groups[group].window == 0,
                        .keys = keys,
                        .blocks = blocks_,
                        .block_bytes = dram_.padded(space.group_bytes[group]),
                        .position_bytes = dram_.padded(space.position_bytes),
                        .now = now};
  dram_.policy().requested(stretch);
  tell_drives(stretch);
}

// The window of the hit, and the one that would have served all that full attention has. A policy
// that heard only of hits would never learn that it evicts windows too soon.
void Requests::announce_windows(const Namespace& space, size_t group, std::span<const Hash> keys,
                                const Matcher& matcher, Time now) {
  const GroupSpec& spec = space.spec.groups[group];
  const size_t hit = matcher.start() + matcher.longest();
  const size_t wanted = std::max(hit, std::min<size_t>(matcher.present(), matcher.limit()));
  size_t begin = window_start(spec, hit);
  if (hit < window_start(spec, wanted)) {
    if (hit > 0) announce(space, group, keys.first(hit).subspan(begin), {}, now);
    begin = window_start(spec, wanted);
  }
  if (wanted > 0) announce(space, group, keys.first(wanted).subspan(begin), {}, now);
}

void Requests::tell_drives(Stretch stretch) {
  if (drives_ == nullptr || drives_->tier.capacity_bytes() == 0) return;
  Tier& tier = drives_->tier;
  blocks_.resize(stretch.keys.size());
  tier.index().find_many(stretch.group, stretch.keys, blocks_);
  stretch.blocks = blocks_;
  tier.policy().requested(stretch);
}

uint32_t Requests::judge(const Namespace& space, OpenRequest& request, Time now) {
  if (request.admitted) return *request.admitted;
  request.admitted = kAllBlocks;
  if (!dram_.may_decline() || request.id == 0) return kAllBlocks;
  // Windows are left out: they are few, and only the engine knows where it will keep them.
  std::optional<GroupId> judged;
  uint64_t bytes = 0;
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    if (space.spec.groups[group].window > 0) continue;
    judged = judged.value_or(space.first_group + group);
    for (const uint32_t shard : space.spec.groups[group].shard_bytes) bytes += dram_.padded(shard);
  }
  if (!judged) return kAllBlocks;
  const auto keys = std::span(request.keys).first(request.prompt_keys);
  blocks_.resize(keys.size());
  dram_.index().find_many(*judged, keys, blocks_);
  size_t taken = dram_.policy().admits({.group = *judged,
                                        .linked = true,
                                        .keys = keys,
                                        .blocks = blocks_,
                                        .block_bytes = bytes,
                                        .position_bytes = dram_.padded(space.position_bytes),
                                        .keys_before = request.first_position,
                                        .now = now},
                                       dram_.free_bytes(), 0);
  while (taken < keys.size() && pins_.covers(blocks_[taken])) ++taken;
  if (taken < keys.size()) request.refuse_from(request.first_position + taken, now);
  return *request.admitted;
}

void Requests::reconsider(const Namespace& space, OpenRequest& request, Time now) {
  if (request.admitted.value_or(kAllBlocks) == kAllBlocks) return;
  const uint64_t refused = request.prompt_end() - *request.admitted;
  if (now - request.refused_at > kRefusalLifetime ||
      dram_.free_bytes() / dram_.padded(space.position_bytes) >= refused) {
    request.admitted.reset();
  }
}

void Requests::ended(const Namespace& space, const Request& message, Time now) {
  OpenRequest* request = message.id == 0 ? nullptr : table_.by_id(id_of(space, message, {}));
  if (request == nullptr) return;
  request->ended = true;
  count_lookup(*request);
  recorder_.ended(space, request->id, message.reply_tokens, now);
  if (message.reply_tokens == 0) return;
  request->reply_tokens = message.reply_tokens;
  label(space, *request);
}

void Requests::label(const Namespace& space, OpenRequest& request) {
  const Label label{text_of(*request.task), request.reply_tokens};
  auto tell = [&](const Hash& key) {
    for (size_t group = 0; group < space.spec.groups.size(); ++group) {
      dram_.policy().labelled(space.first_group + group, key, label);
      if (drives_) drives_->tier.policy().labelled(space.first_group + group, key, label);
    }
  };
  if (request.prompt_keys > 0) tell(request.keys[request.prompt_keys - 1]);
  if (request.keys.size() > request.prompt_keys) tell(request.keys.back());
}

// Whether a shard of a block is in DRAM or below it.
bool Requests::has(const Namespace& space, uint16_t group, uint16_t shard, const Hash& key) const {
  const BlockId block = dram_.index().find(space.first_group + group, key);
  return dram_.serves(block, space.spec.digest, shard) ||
         (drives_ && drives_->find(space, group, key) != kNone);
}

bool Requests::was_there(const Namespace& space, const Hash& key) const {
  return ends_.find(name_in(space, key, Purpose::kEnd)) ||
         (misses && misses->was_stored(space, key));
}

void Requests::remember_end(const Namespace& space, const Hash& key) {
  const uint64_t name = name_in(space, key, Purpose::kEnd);
  if (!ends_.find(name)) ends_.add(name, 0);
}

// Returns the request of a store, and the position in it of the chain's first missing key.
RequestTable::Found Requests::join(const Chain& chain, size_t first_missing) {
  const Request& message = chain.request;
  if (first_missing < chain.keys.size()) {
    if (const auto found = table_.by_key(chain.space, chain.keys[first_missing])) return found;
  }
  if (auto found = table_.by_key(chain.space, message.last_key)) {
    const uint64_t passed = uint64_t{message.first_position} + first_missing + 1;
    const uint64_t ahead = std::max<uint64_t>(message.transfer_keys, passed) - passed;
    if (found.position < found.request->prompt_end()) {
      found.position -= std::min<uint64_t>(ahead, found.position);
    }
    return found;
  }
  if (first_missing == chain.keys.size()) return {};
  const Hash* before = first_missing > 0 ? &chain.keys[first_missing - 1] : chain.parent;
  auto found = before ? table_.by_key(chain.space, *before) : RequestTable::Found{};
  ++found.position;
  return found;
}

Admission Requests::admit(const Chain& chain) {
  const Request& message = chain.request;
  if (chain.in_first_shard()) recorder_.transferred(chain, chain.keys, true);
  blocks_.resize(chain.keys.size());
  dram_.index().find_many(chain.group_id(), chain.keys, blocks_);
  auto lacks = [&](BlockId block) { return !chain.is_served(dram_, block); };
  const size_t first_missing = std::ranges::find_if(blocks_, lacks) - blocks_.begin();
  auto [request, position] = join(chain, first_missing);
  Admission admission{.continues = request != nullptr, .keys = chain.keys.size()};
  if (request == nullptr && first_missing < chain.keys.size()) {
    request = &table_.open(chain.space, 0, 0, {});
  }
  protection_.storing(request);
  if (request == nullptr) return admission;

  admission.request = request->slot;
  request->begun = true;
  request->active_at = chain.now;
  reconsider(chain.space, *request, chain.now);
  table_.touch(*request);
  request->essential |= (message.flags & kEssential) != 0;
  if (!table_.by_key(chain.space, message.last_key)) {
    table_.extend(chain.space, *request, message.last_key);
  }
  take_hints(chain, *request);
  const uint32_t admitted = judge(chain.space, *request, chain.now);
  if (admitted != kAllBlocks && !(message.flags & kEssential)) {
    admission.keys =
        std::min<size_t>(admission.keys, first_missing + admitted - std::min(admitted, position));
  }
  // A block that has some of its shards is of no use without the rest. A pinned one has room.
  while (admission.keys < chain.keys.size()) {
    const BlockId block = dram_.index().find(chain.group_id(), chain.keys[admission.keys]);
    if (block == kNone || !(dram_.index()[block].resident() || pins_.covers(block))) break;
    ++admission.keys;
  }
  if (chain.linked() && chain.parent != nullptr) {
    // Chunks may come in any order, so a parent that has never been there may be on its way. But a
    // transfer goes head first, and so does a client that names its requests.
    const bool there =
        message.flags & kFollowsGrant || has(chain.space, chain.group, chain.shard, *chain.parent);
    if (there) {
      admission.parent = *chain.parent;
    } else if (message.first_position > 0 || request->named ||
               was_there(chain.space, *chain.parent)) {
      admission.keys = 0;
    }
  }
  remember_end(chain.space, message.last_key);
  return admission;
}

// A client that does not name its requests tells of them through its stores.
void Requests::take_hints(const Chain& chain, OpenRequest& request) {
  const Request& message = chain.request;
  if (request.named) return;
  const bool adds_to_reply = message.decoded_keys > 0 && message.first_position == 0 &&
                             chain.group == leading_group(chain.space) && chain.in_first_shard();
  if (request.task == message.task && !adds_to_reply) return;
  request.task = message.task;
  if (adds_to_reply) request.reply_tokens += message.decoded_keys * chain.space.block_tokens;
  label(chain.space, request);
}

bool Requests::reachable(const Grant& grant) const {
  return !grant.admission.parent ||
         has(*grant.space, grant.group, grant.shard, *grant.admission.parent);
}

void Requests::stored(const Grant& grant, Time now) {
  const Lease& lease = grant.leases[0];
  if (grant.admission.request == kNone || lease.claims.empty() || lease.pins.empty()) return;
  OpenRequest& request = table_[grant.admission.request];
  if (request.first_group != grant.space->first_group) return;  // It has been forgotten meanwhile.
  if (!request.essential && !has_parts(grant.space->spec)) return;  // Parent links are enough.
  protection_.keep(request, lease.claims, grant.space->spec.groups[grant.group].window == 0, now);
}

// The shards that have yet to come could never make this block whole, nor any block behind it.
void Requests::lost_shards(const Namespace& space, const Hash& key) {
  const auto [request, position] = table_.by_key(space, key);
  if (request == nullptr || !request->begun || position >= request->prompt_end()) return;
  request->refuse_from(position, request->active_at);
}

// Returns whether a lookup announced the load.
bool Requests::begin_load(const Namespace& space, const Hash& first_key, const Hash& last_key) {
  OpenRequest* request = table_.take_load(space, first_key, last_key);
  if (request == nullptr) return false;
  request->begun = true;
  if (request->uncounted && request->later_answer) request->uncounted = request->later_answer;
  count_lookup(*request);
  return true;
}

void Requests::loading(const Chain& chain, const Grant& grant, bool& is_request) {
  const std::vector<BlockId>& blocks = grant.leases[0].claims;
  // A load with windows has begun with a lookup of its own.
  if (!chain.in_first_shard() || blocks.empty() || chain.space.spec.windowed()) return;
  if (chain.request.first_position == 0 && chain.group == 0) {
    is_request = !begin_load(chain.space, chain.keys[0], chain.request.last_key);
  }
  if (!is_request || dram_.index()[blocks.back()].claims > 1) return;  // A lookup holds it.
  dram_.policy().requested(chain.stretch(dram_, blocks));
  tell_drives(chain.stretch(dram_, blocks));
  recorder_.transferred(chain, chain.keys.first(blocks.size()), false);
}

void Requests::count_lookup(OpenRequest& request) {
  if (const auto counts = std::exchange(request.uncounted, std::nullopt)) {
    count(request.space, *counts);
  }
}

void Requests::count_all() {
  table_.for_each([&](OpenRequest& request) { count_lookup(request); });
}

}  // namespace ucmd
