#pragma once

#include <map>
#include <memory>
#include <optional>

#include "ipc/protocol.h"
#include "simulator/trace.h"

namespace ucmd {

struct ReplayOptions {
  std::string policy;  // One of `policy_names()`, or "opt".
  uint32_t pages;
  uint32_t page_bytes;
  std::optional<uint64_t> history_bytes;
  bool may_decline;
  // What the requests of each `block_bytes` store. With no shape that is one group of that size,
  // or of one page.
  std::map<uint32_t, std::vector<GroupSpec>> shapes{};
  uint64_t drive_pages = 0;

  std::vector<GroupSpec> groups_of(uint32_t block_bytes) const;
};

// In blocks of prompts, as the daemon's Traffic counts them.
struct ReplayCounts {
  uint64_t engine_blocks = 0;
  uint64_t requested_blocks = 0;
  uint64_t hit_blocks = 0;
};

// Runs a trace's requests one at a time, from a cold cache. The trace must outlive it.
class Replay {
 public:
  virtual ~Replay() = default;

  // Runs up to this many more requests, and returns how many it ran.
  size_t advance(size_t requests);
  const ReplayCounts& counts() const { return counts_; }
  void reset_counts() { counts_ = {}; }
  virtual uint64_t history_bytes() const { return 0; }

 protected:
  explicit Replay(const Trace& trace) : trace_(trace) {}
  // Looks a request up, stores it, and returns where its hit ends.
  virtual size_t serve(const Trace::Request& request) = 0;

  const Trace& trace_;

 private:
  size_t next_ = 0;
  ReplayCounts counts_;
};

std::unique_ptr<Replay> make_replay(const Trace& trace, const ReplayOptions& options);
// Sets each request's `engine_blocks`. The requests go in turn to so many engines, which each have
// a cache with these options.
void model_engines(Trace& trace, size_t engines, const ReplayOptions& options);

}  // namespace ucmd
