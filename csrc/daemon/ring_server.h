#pragma once

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>

#include "daemon/endpoint.h"

namespace ucmd {

struct ClientStats {
  Traffic traffic;
  uint64_t held_bytes;
  size_t grants;
};

struct ServerStats {
  std::map<Place, TierStats> tiers;
  std::map<AttachmentId, ClientStats> clients;
  std::vector<Namespace> namespaces;
  Traffic traffic;
  size_t holds;
};

// The thread that owns the cache and serves every ring. It never takes the GIL, and shares no lock
// with a request: the methods below hand their work to it and wait.
class RingServer {
 public:
  explicit RingServer(const CacheOptions& options);
  ~RingServer();

  AttachmentId attach(int rings_descriptor, int doorbell_descriptor);
  // Stops serving a client, and returns whether it still has a grant.
  bool hang_up(AttachmentId id);
  // Frees a client's pages. Only for one that can no longer touch them.
  void detach(AttachmentId id);
  void add_pool(Place place, const TierOptions& options);
  void disable_pool(Place place);
  ServerStats stats();
  // What clients asked for since the last call, if that said to record.
  Recorder::Batch drain_recorder(bool keep_recording);
  // The clients that broke the protocol since the last call, with what they did.
  std::vector<std::pair<AttachmentId, std::string>> take_faults();

 private:
  template <typename Work>
  auto run(Work work);
  void loop();
  bool serve_rings(Time now);
  void run_commands();
  void sleep_until(Time deadline);
  void watch(int descriptor);

  Cache cache_;
  std::map<AttachmentId, Endpoint> endpoints_;
  AttachmentId next_id_ = 0;
  bool stopping_ = false;
  Descriptor epoll_;
  Descriptor command_bell_;

  std::mutex mutex_;  // Guards the two vectors.
  std::vector<std::function<void()>> commands_;
  std::vector<std::pair<AttachmentId, std::string>> faults_;
  std::atomic<bool> has_commands_ = false;
  std::thread thread_;
};

}  // namespace ucmd
