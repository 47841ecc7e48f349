#pragma once

#include <array>

#include "cache/grant.h"
#include "cache/holds.h"
#include "cache/matcher.h"
#include "cache/recorder.h"

namespace ucmd {

// Tells the policies of DRAM and the lower tier, and the recorder, of each request once.
//
// A request's first lookup stands for it, since only a lookup has all the keys, hit or not. A
// scheduler may repeat the lookup while the request waits, and the load then fetches what was
// found: neither is a further request. A load that no lookup announced is one.
class Requests {
 public:
  Requests(Tier& dram, Tier* lower) : dram_(dram), lower_(lower) {}

  // Call both before the lookup's hold is made, or ended by the grant.
  void looked_up(const Namespace& space, std::span<const Hash> keys, const Matcher& matcher,
                 bool part_of_load, Time now);
  void granted(AttachmentId client, const Chain& chain, const Grant& grant);

  Recorder& recorder() { return recorder_; }

 private:
  // The latest requests, by digests of their keys. 0 is none.
  struct Recent {
    std::array<uint64_t, 32> digests{};
    size_t next = 0;

    bool contains(uint64_t digest) const;
    void add(uint64_t digest) { digests[next++ % digests.size()] = digest; }
    bool take(uint64_t digest);
  };

  void announce(const Namespace& space, size_t group, std::span<const Hash> keys,
                std::span<const BlockId> hits, Time now);
  void tell_lower(Stretch stretch);

  Tier& dram_;
  Tier* lower_;
  Recorder recorder_;
  Recent unfinished_;  // Last keys that no transfer has reached.
  Recent unloaded_;    // First keys that no load has begun with.
  AttachmentId announced_loader_ = kNone;
  std::vector<BlockId> blocks_;  // Scratch.
};

}  // namespace ucmd
