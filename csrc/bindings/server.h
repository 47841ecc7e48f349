#pragma once

#include "bindings/bindings.h"
#include "daemon/ring_server.h"

namespace ucmd::bindings {

nb::dict to_dict(const TierStats& tier);
inline std::vector<Hash> to_digests(const nb::bytes& packed) {
  const auto digests = array_of<Hash>(view_of(packed));
  return {digests.begin(), digests.end()};
}
// Adds the methods that serve the backends.
void bind_tiering(nb::module_& module, nb::class_<RingServer>& server);
void bind_change_feed(nb::module_& module, nb::class_<RingServer>& server);
void bind_erasure(nb::module_& module);

}  // namespace ucmd::bindings
