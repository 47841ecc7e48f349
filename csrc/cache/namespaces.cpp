#include "cache/namespaces.h"

#include <algorithm>
#include <numeric>

namespace ucmd {

Namespace& Namespaces::open(NamespaceSpec spec) {
  auto found = by_digest_.find(spec.digest);
  if (found == by_digest_.end()) {
    if (next_group_ >= kNone - kMaxGroups) throw ProtocolError("the daemon is out of group ids");
    Namespace space{std::move(spec), next_group_, {}};
    for (const GroupSpec& group : space.spec.groups) {
      const auto absent = std::ranges::count(group.shard_bytes, 0u);
      space.shards_needed.push_back(group.shard_bytes.size() - absent);
      space.group_bytes.push_back(
          std::accumulate(group.shard_bytes.begin(), group.shard_bytes.end(), uint64_t{0}));
      space.position_bytes += space.group_bytes.back();
      ++next_group_;
    }
    const Hash digest = space.spec.digest;
    found = by_digest_.emplace(digest, std::move(space)).first;
  } else if (found->second.spec.groups != spec.groups) {
    throw ProtocolError("a known namespace was opened with other block sizes");
  }
  ++found->second.attachments;
  return found->second;
}

void Namespaces::close(Namespace& space) {
  --space.attachments;
  forget_if_unused(space);
}

void Namespaces::entry_added(const Hash& digest, uint32_t bytes) {
  Namespace& space = by_digest_.at(digest);
  ++space.entries;
  space.payload_bytes += bytes;
}

void Namespaces::entry_removed(const Hash& digest, uint32_t bytes) {
  Namespace& space = by_digest_.at(digest);
  --space.entries;
  space.payload_bytes -= bytes;
  forget_if_unused(space);
}

std::vector<Namespace> Namespaces::list() const {
  std::vector<Namespace> spaces;
  for (const auto& [digest, space] : by_digest_) spaces.push_back(space);
  std::ranges::sort(spaces, {}, &Namespace::first_group);
  return spaces;
}

void Namespaces::forget_if_unused(const Namespace& space) {
  if (space.attachments == 0 && space.entries == 0) by_digest_.erase(Hash(space.spec.digest));
}

}  // namespace ucmd
