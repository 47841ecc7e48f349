#include "ipc/protocol.h"

#include <algorithm>

#include "common/memory.h"

namespace ucmd {

std::vector<std::byte> NamespaceSpec::pack() const {
  std::vector<std::byte> body;
  auto append = [&](std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, std::back_inserter(body));
  };
  append(bytes_of(digest));
  append(bytes_of<uint32_t>(groups.size()));
  append(bytes_of<uint32_t>(groups.front().shard_bytes.size()));
  for (const GroupSpec& group : groups) {
    append(bytes_of(group.window));
    append(std::as_bytes(std::span(group.shard_bytes)));
  }
  append(std::as_bytes(std::span(description)));
  return body;
}

NamespaceSpec NamespaceSpec::unpack(std::span<const std::byte> body) {
  NamespaceSpec spec;
  spec.digest = take<Hash>(body);
  const auto groups = take<uint32_t>(body);
  const auto shards = take<uint32_t>(body);
  if (groups == 0 || groups > kMaxGroups || shards == 0 || shards > kMaxShards) {
    throw ProtocolError("a namespace has an impossible number of groups or shards");
  }
  spec.groups.resize(groups);
  for (GroupSpec& group : spec.groups) {
    group.window = take<uint32_t>(body);
    group.shard_bytes.resize(shards);
    for (uint32_t& bytes : group.shard_bytes) bytes = take<uint32_t>(body);
    const uint32_t largest = std::ranges::max(group.shard_bytes);
    if (largest == 0 || largest > kMaxBlockBytes) {
      throw ProtocolError("a namespace has an impossible block size");
    }
  }
  if (body.size() > kMaxDescriptionBytes) throw ProtocolError("a description is too long");
  spec.description.assign(reinterpret_cast<const char*>(body.data()), body.size());
  return spec;
}

bool NamespaceSpec::windowed() const {
  return std::ranges::any_of(groups, [](const GroupSpec& group) { return group.window > 0; });
}

}  // namespace ucmd
