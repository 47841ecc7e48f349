#include "cache/requests.h"

#include <algorithm>

namespace ucmd {
namespace {

// Bounds the work of a lookup that misses. To the policy, keys past these were not requested.
constexpr size_t kMaxMissedKeys = 16384;

uint64_t digest_of(const Namespace& space, const Hash& key) {
  return scramble(key, space.first_group) | 1;
}

}  // namespace

bool Requests::Recent::contains(uint64_t digest) const {
  return std::ranges::find(digests, digest) != digests.end();
}

bool Requests::Recent::take(uint64_t digest) {
  const auto found = std::ranges::find(digests, digest);
  return found != digests.end() && std::exchange(*found, 0);
}

void Requests::looked_up(const Namespace& space, std::span<const Hash> keys, const Matcher& matcher,
                         bool part_of_load, Time now) {
  if (keys.empty() || unfinished_.contains(digest_of(space, keys.back()))) return;
  const size_t longest = matcher.hits(0).size();
  if (part_of_load && (longest == 0 || dram_.index()[matcher.hits(0).back()].claims > 0)) return;
  unfinished_.add(digest_of(space, keys.back()));
  if (longest > 0) unloaded_.add(digest_of(space, keys.front()));
  recorder_.requested(space, keys, now);

  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    const size_t window = std::min<size_t>(space.spec.groups[group].window, longest);
    if (space.spec.groups[group].window == 0) {
      announce(space, group, keys.first(std::min(keys.size(), longest + kMaxMissedKeys)),
               matcher.hits(group), now);
    } else if (window > 0) {
      announce(space, group, keys.first(longest).last(window), matcher.hits(group).last(window),
               now);
    }
  }
}

void Requests::announce(const Namespace& space, size_t group, std::span<const Hash> keys,
                        std::span<const BlockId> hits, Time now) {
  const GroupId group_id = space.first_group + group;
  blocks_.assign(hits.begin(), hits.end());
  blocks_.resize(keys.size());
  dram_.index().find_many(group_id, keys.subspan(hits.size()),
                          std::span(blocks_).subspan(hits.size()));
  const Stretch stretch{.group = group_id,
                        .linked = space.spec.groups[group].window == 0,
                        .keys = keys,
                        .blocks = blocks_,
                        .block_bytes = dram_.padded(space.group_bytes[group]),
                        .position_bytes = dram_.padded(space.position_bytes),
                        .now = now};
  dram_.policy().requested(stretch);
  tell_lower(stretch);
}

void Requests::tell_lower(Stretch stretch) {
  if (lower_ == nullptr) return;
  blocks_.resize(stretch.keys.size());
  lower_->index().find_many(stretch.group, stretch.keys, blocks_);
  stretch.blocks = blocks_;
  lower_->policy().requested(stretch);
}

void Requests::granted(AttachmentId client, const Chain& chain, const Grant& grant) {
  if (!chain.in_first_shard()) return;
  const std::vector<BlockId>& blocks = grant.stakes[0].claims;
  if (!blocks.empty()) unfinished_.take(digest_of(chain.space, chain.keys[blocks.size() - 1]));
  if (grant.storing) return recorder_.transferred(chain, chain.keys, true);
  if (blocks.empty()) return;

  // A lookup's hold shows that it came first, unless its caller has let go of it.
  if (chain.request.first_position == 0 && chain.group == 0) {
    const bool announced = unloaded_.take(digest_of(chain.space, chain.keys[0]));
    announced_loader_ = announced ? client : kNone;
  }
  if (client == announced_loader_ || dram_.index()[blocks.back()].claims > 1) return;
  dram_.policy().requested(chain.stretch(dram_, blocks));
  tell_lower(chain.stretch(dram_, blocks));
  recorder_.transferred(chain, chain.keys.first(blocks.size()), false);
}

}  // namespace ucmd
