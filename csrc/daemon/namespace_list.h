#pragma once

#include "daemon/ring_server.h"

namespace ucmd {

struct NamespaceStats {
  Hash digest;
  uint64_t serial = 0;
  uint64_t clients = 0;
  Usage dram;
  Usage lower;
  Traffic traffic;
  std::optional<std::string> quota;  // Its model, as in Namespaces.
  bool is_private = false;
  Hash family;
  std::string description;
};

struct NamespaceList {
  std::vector<NamespaceStats> listed;  // In the order of opening.
  size_t unlisted = 0;
  Usage unlisted_dram;
  Usage unlisted_lower;
};

// Lists at most so many namespaces, with descriptions of at most so many bytes in all: first those
// that have a client, and among equals the largest and then the
// newest. The ring thread does its part a slice at a time.
NamespaceList list_namespaces(RingServer& server, size_t most, size_t most_bytes);

}  // namespace ucmd
