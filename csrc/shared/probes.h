#pragma once

#include <unordered_map>

#include "cache/matcher.h"
#include "common/blocking_queue.h"

namespace ucmd {

// The lookups that missed on this host, and are being put to the shared stores.
//
// A probe *runs* until the stores have been asked and what they had is in DRAM. Whoever polls it is
// told that it is pending until then, or until its deadline. It keeps the blocks that arrived until
// the lookup that they were for comes again.
class Probes {
 public:
  struct Wanted {
    NamespaceSpec space;
    std::vector<Hash> keys;
    std::vector<uint8_t> present;  // For each group, then each key.
    Duration time_left;
  };

  Probes(Tier& dram, LowerTier* lower, Duration deadline, Duration hold_lifetime)
      : dram_(dram), lower_(lower), deadline_(deadline), hold_lifetime_(hold_lifetime) {}

  // Both start a probe if need be. `longest` is what this host has. The first says if it is
  // pending.
  bool poll(const Namespace& space, std::span<const Hash> keys, size_t longest, Time now);
  void looked_up(const Namespace& space, std::span<const Hash> keys, size_t longest, Time now);
  // Whether a poll for these keys has been given up at its deadline.
  bool awaited_in_vain(const Namespace& space, std::span<const Hash> keys) const;

  BlockingQueue<uint32_t> started;
  // What a running probe still lacks. Nothing, if no client is left to want it.
  std::optional<Wanted> wanted(uint32_t id, const Namespaces& namespaces, Time now);
  void arrived(uint32_t id, std::span<const BlockId> blocks);
  void end(uint32_t id, Time now);
  // Returns when to call again.
  Time expire(Time now);

 private:
  struct Probe {
    Hash space;
    std::vector<Hash> keys;  // Empty once it has ended.
    Time deadline;
    Time forget_at = Time::max();
    bool polled = false;
    bool overdue = false;
    std::vector<BlockId> claims{};

    bool running() const { return !keys.empty(); }
  };

  Probe* find_or_start(const Namespace& space, std::span<const Hash> keys, size_t longest,
                       Time now);
  void forget_by(Probe& probe, Time time);
  void drop_claims(Probe& probe);

  Tier& dram_;
  LowerTier* lower_;
  Duration deadline_;
  Duration hold_lifetime_;
  std::unordered_map<uint32_t, Probe> probes_;
  size_t running_ = 0;
  Time next_expiry_ = Time::max();
};

}  // namespace ucmd
