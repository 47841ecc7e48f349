#include "cache/namespaces.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

namespace ucmd {
namespace {

// A description is JSON with sorted keys and no spaces, so these two need no parser.
uint32_t block_tokens_of(const NamespaceSpec& spec) {
  uint32_t tokens = 0;
  std::sscanf(spec.description.c_str(), "{\"block_tokens\":%9u", &tokens);
  return tokens;
}

bool is_of_model(const NamespaceSpec& spec, const std::string& model) {
  const std::string start = "\"format\":1,\"model\":\"" + model;
  return spec.description.find(start + '"') != std::string::npos ||
         spec.description.find(start + '@') != std::string::npos;
}

}  // namespace

Namespace& Namespaces::open(NamespaceSpec spec, EntryId note) {
  auto found = by_digest_.find(spec.digest);
  if (found == by_digest_.end()) {
    if (next_group_ >= kNone - kMaxGroups) throw ProtocolError("the daemon is out of group ids");
    Namespace space{std::move(spec), next_group_, {}};
    space.block_tokens = block_tokens_of(space.spec);
    const auto quota = std::ranges::find_if(
        quota_models, [&](const std::string& model) { return is_of_model(space.spec, model); });
    for (const GroupSpec& group : space.spec.groups) {
      const auto absent = std::ranges::count(group.shard_bytes, 0u);
      space.shards_needed.push_back(group.shard_bytes.size() - absent);
      space.group_bytes.push_back(
          std::accumulate(group.shard_bytes.begin(), group.shard_bytes.end(), uint64_t{0}));
      space.position_bytes += space.group_bytes.back();
      if (quota != quota_models.end()) quotas_[next_group_] = quota - quota_models.begin();
      ++next_group_;
    }
    const Hash digest = space.spec.digest;
    found = by_digest_.emplace(digest, std::move(space)).first;
  } else if (found->second.spec.groups != spec.groups) {
    throw ProtocolError("a known namespace was opened with other block sizes");
  }
  Namespace& space = found->second;
  if (space.note == kNone) space.note = note;
  ++space.attachments;
  return space;
}

void Namespaces::close(Namespace& space) {
  --space.attachments;
  forget_if_unused(space);
}

const Namespace* Namespaces::find(const Hash& digest) const {
  const auto found = by_digest_.find(digest);
  return found == by_digest_.end() ? nullptr : &found->second;
}

const Namespace* Namespaces::vouch_for(const EntryKey& key) const {
  const Namespace* space = find(key.space);
  if (space == nullptr || key.group >= space->spec.groups.size()) return nullptr;
  const auto& shard_bytes = space->spec.groups[key.group].shard_bytes;
  const bool fits = key.shard < shard_bytes.size() && key.bytes == shard_bytes[key.shard];
  return fits && key.bytes > 0 ? space : nullptr;
}

void Namespaces::entry_added(const EntryKey& key, Usage Namespace::* tier) {
  Namespace& space = by_digest_.at(key.space);
  on_added(key);
  ++(space.*tier).entries;
  (space.*tier).payload_bytes += key.bytes;
  if (space.dram.entries == 1 && space.note == kNone) {
    space.note = notes_.add_note(space.spec.pack());
  }
}

void Namespaces::entry_removed(const EntryKey& key, Usage Namespace::* tier) {
  Namespace& space = by_digest_.at(key.space);
  --(space.*tier).entries;
  (space.*tier).payload_bytes -= key.bytes;
  forget_if_unused(space);
}

std::optional<size_t> Namespaces::quota_of(GroupId group) const {
  const auto found = quotas_.find(group);
  return found == quotas_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Namespace> Namespaces::list() const {
  std::vector<Namespace> spaces;
  for (const auto& [digest, space] : by_digest_) spaces.push_back(space);
  std::ranges::sort(spaces, {}, &Namespace::first_group);
  return spaces;
}

void Namespaces::forget_if_unused(Namespace& space) {
  if (space.dram.entries > 0) return;
  // The notes have little room, and the drives may hold very many namespaces.
  if (space.note != kNone) notes_.remove(std::exchange(space.note, kNone));
  if (space.attachments + space.lower.entries > 0) return;
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    quotas_.erase(space.first_group + group);
  }
  by_digest_.erase(Hash(space.spec.digest));
}

}  // namespace ucmd
