#include "bindings/server.h"

namespace ucmd::bindings {
namespace {

uint64_t watch(RingServer& server, const nb::bytes& packed) {
  const Hash space = to_digests(packed).at(0);
  const ReleasedGil unlocked;
  return server.with_cache([&](Cache& cache) { return cache.namespaces().changes.watch(space); });
}

void unwatch(RingServer& server, uint64_t id) {
  server.with_cache([&](Cache& cache) { cache.namespaces().changes.unwatch(id); });
}

nb::object changed_blocks(RingServer& server, uint64_t id) {
  const auto blocks = [&] {
    const ReleasedGil unlocked;
    return server.with_cache([&](Cache& cache) { return cache.namespaces().changes.take(id); });
  }();
  if (!blocks) return nb::none();
  return nb::bytes(blocks->data(), blocks->size() * sizeof(Hash));
}

nb::bytes tiers_of(RingServer& server, const nb::bytes& packed_space, const nb::bytes& packed) {
  const Hash space = to_digests(packed_space).at(0);
  const std::vector<Hash> keys = to_digests(packed);
  const auto tiers = [&] {
    const ReleasedGil unlocked;
    return server.with_cache([&](Cache& cache) { return cache.tiers_of(space, keys); });
  }();
  return nb::bytes(tiers.data(), tiers.size());
}

}  // namespace

void bind_change_feed(nb::module_& module, nb::class_<RingServer>& server) {
  server.def("watch", &watch)
      .def("unwatch", &unwatch, WithoutGil())
      .def("changed_blocks", &changed_blocks)
      .def("tiers_of", &tiers_of);
  module.attr("IN_DRAM") = kInDram;
  module.attr("ON_SSD") = kOnSsd;
  module.def("hash_of_key", [](const nb::bytes& key) {
    const Hash hash = hash_of_key(view_of(key));
    return nb::bytes(&hash, sizeof(Hash));
  });
}

}  // namespace ucmd::bindings
