#pragma once

#include <string>

#include "cache/cache.h"
#include "common/memory.h"

namespace ucmd {

// The daemon's end of one attachment's rings. It validates each request and answers it.
class Endpoint {
 public:
  Endpoint(Cache& cache, Attachment& client, int rings_descriptor, int doorbell_descriptor);
  ~Endpoint() { hang_up(); }

  int doorbell() const { return doorbell_.number(); }
  bool has_request() const { return !hung_up_ && !requests_.empty(); }
  // Why the client was dropped; empty if it was not.
  const std::string& fault() const { return fault_; }

  void serve_one(Time now);
  // Serves the requests that wait now, and none that come meanwhile.
  void serve_backlog(Time now);
  void announce_settings(ArenaSize arena);
  void announce_sleep(bool asleep) { requests_.announce_sleep(asleep); }
  // Wakes a client that was told to wait for a lower tier.
  void announce_progress();
  // Stops serving. The client keeps its pages, since it may still be copying.
  void hang_up();

 private:
  void dispatch(const Request& request, std::span<const std::byte> body, Time now);
  void serve_prefix(const Request& request, std::span<const Hash> keys, Time now);
  std::span<const Hash> gather_keys(const Request& request, std::span<const Hash> part);
  void answer(const Reply& reply, std::span<const std::byte> body = {});

  Cache& cache_;
  Attachment& client_;
  Descriptor doorbell_;
  Mapping mapping_;
  SharedRings& shared_;
  RingReader requests_;
  RingWriter replies_;
  bool hung_up_ = false;
  bool pending_ = false;
  std::string fault_;
  std::vector<std::byte> message_;
  std::vector<Hash> long_lookup_;
  std::vector<Placement> placements_;
};

}  // namespace ucmd
