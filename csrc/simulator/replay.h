#pragma once

#include <memory>
#include <optional>

#include "simulator/trace.h"

namespace ucmd {

struct ReplayOptions {
  std::string policy;  // One of `policy_names()`, or "opt".
  uint32_t pages;
  uint32_t page_bytes;  // A block takes one page unless the trace gives its size.
  std::optional<uint64_t> history_bytes;
  bool may_decline;
};

// Runs a trace's requests one at a time, from a cold cache. The trace must outlive it.
class Replay {
 public:
  virtual ~Replay() = default;

  // Runs up to this many more requests, and returns how many it ran.
  size_t advance(size_t requests);
  uint64_t hit_blocks() const { return hit_blocks_; }
  virtual uint64_t history_bytes() const { return 0; }

 protected:
  explicit Replay(const Trace& trace) : trace_(trace) {}
  // Looks a request up, stores it, and returns how many of its blocks were hits.
  virtual size_t serve(const Trace::Request& request) = 0;

  const Trace& trace_;

 private:
  size_t next_ = 0;
  uint64_t hit_blocks_ = 0;
};

std::unique_ptr<Replay> make_replay(const Trace& trace, const ReplayOptions& options);

}  // namespace ucmd
