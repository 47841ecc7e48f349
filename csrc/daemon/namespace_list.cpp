#include "daemon/namespace_list.h"

#include <deque>

namespace ucmd {
namespace {

constexpr size_t kCountedPerSlice = 512;
constexpr size_t kDescribedPerSlice = 16;

auto importance(const NamespaceStats& space) {
  return std::tuple(space.clients > 0, space.dram.payload_bytes + space.lower.payload_bytes,
                    space.serial);
}

std::deque<NamespaceStats> count_namespaces(RingServer& server) {
  std::deque<NamespaceStats> spaces;
  auto count = [&](const Namespaces& all, const Namespace& space) {
    const auto quota = space.quota ? std::optional(all.quota_models()[*space.quota]) : std::nullopt;
    spaces.push_back({space.spec.digest, space.serial, space.clients, space.dram, space.lower,
                      space.traffic, quota, space.is_private, space.family->digest});
  };
  for (std::optional<uint64_t> next = 0; next;) {
    next = server.with_cache([&](Cache& cache) {
      Namespaces& all = cache.namespaces();
      return all.for_some(*next, kCountedPerSlice, std::bind_front(count, std::cref(all)));
    });
  }
  return spaces;
}

}  // namespace

NamespaceList list_namespaces(RingServer& server, size_t most, size_t most_bytes) {
  std::deque<NamespaceStats> spaces = count_namespaces(server);
  std::ranges::sort(spaces, std::greater(), importance);
  NamespaceList list;
  size_t bytes = 0;
  auto has_room = [&] {
    return !spaces.empty() && list.listed.size() < most && bytes < most_bytes;
  };
  while (has_room()) {
    server.with_cache([&](Cache& cache) {
      for (size_t done = 0; done < kDescribedPerSlice && has_room(); ++done, spaces.pop_front()) {
        const Namespace* space = cache.namespaces().find(spaces.front().digest);
        if (space == nullptr) continue;
        list.listed.emplace_back(spaces.front()).description = space->spec.description;
        bytes += space->spec.description.size();
      }
    });
  }
  std::ranges::sort(list.listed, {}, &NamespaceStats::serial);
  list.unlisted = spaces.size();
  for (const NamespaceStats& space : spaces) {
    list.unlisted_dram += space.dram;
    list.unlisted_lower += space.lower;
  }
  return list;
}

}  // namespace ucmd
