#pragma once

#include "cache/grant.h"
#include "cache/matcher.h"
#include "cache/misses.h"
#include "cache/pinned_prefixes.h"
#include "cache/protection.h"
#include "cache/recorder.h"

namespace ucmd {

// Follows each request of an engine from its lookup to its end, however its blocks are stored.
//
// The first lookup stands for the request, since only a lookup has all the keys, hit or not. The
// policies and the recorder hear of it once, and DRAM's policy judges once how much of the prompt
// to take. A load or a store that no lookup announced is a request of its own, and is not judged.
class Requests {
 public:
  Requests(Tier& dram, const PinnedPrefixes& pins);

  void set_drives(Drives& drives) { drives_ = &drives; }
  void set_hold_lifetime(Duration lifetime);

  // Given a request whose lookup has yet to be counted, when that can wait no longer.
  std::function<void(const Hash& space, const LookupCounts&)> count;
  // If it is set, it knows more of the blocks that were evicted.
  const Misses* misses = nullptr;

  // Call before the lookup's hold is made. Returns null for a lookup that is only part of a load.
  OpenRequest* looked_up(const Namespace& space, const Request& message, std::span<const Hash> keys,
                         const Matcher& matcher, Time now);
  // How many leading blocks of the prompt DRAM takes, or kAllBlocks.
  uint32_t judge(const Namespace& space, OpenRequest& request, Time now);
  void ended(const Namespace& space, const Request& message, Time now);

  // Call before a store's grant is built.
  Admission admit(const Chain& chain);
  // Whether a store's blocks may be published: their parent can go while they are copied.
  bool reachable(const Grant& grant) const;
  void stored(const Grant& grant, Time now);
  // Call when a block is evicted before all its shards have come.
  void lost_shards(const Namespace& space, const Hash& key);
  // Call before the grant ends a hold. `is_request` is the client's, and lasts for one transfer.
  void loading(const Chain& chain, const Grant& grant, bool& is_request);

  void count_all();
  Time expire(Time now) { return protection_.expire(now); }
  void back_tables() {
    table_.back();
    ends_.back();
  }
  Recorder& recorder() { return recorder_; }

 private:
  void announce(const Namespace& space, size_t group, std::span<const Hash> keys,
                std::span<const BlockId> known, Time now);
  void announce_windows(const Namespace& space, size_t group, std::span<const Hash> keys,
                        const Matcher& matcher, Time now);
  void tell_drives(Stretch stretch);
  void label(const Namespace& space, OpenRequest& request);
  // Has a request judged again if its refusal is old, or if there is now room for all of it.
  void reconsider(const Namespace& space, OpenRequest& request, Time now);
  void take_hints(const Chain& chain, OpenRequest& request);
  void count_lookup(OpenRequest& request);
  bool has(const Namespace& space, uint16_t group, uint16_t shard, const Hash& key) const;
  bool begin_load(const Namespace& space, const Hash& first_key, const Hash& last_key);
  bool was_there(const Namespace& space, const Hash& key) const;
  void remember_end(const Namespace& space, const Hash& key);
  RequestTable::Found join(const Chain& chain, size_t first_missing);

  Tier& dram_;
  const PinnedPrefixes& pins_;
  Drives* drives_ = nullptr;
  Duration patience_{};
  RequestTable table_;
  Protection protection_;
  Recorder recorder_;
  Ghosts ends_;  // The last keys of hits and of stores, which are the parents that stores name.
  std::vector<BlockId> blocks_;  // Scratch.
};

}  // namespace ucmd
