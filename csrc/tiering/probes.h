#pragma once

#include <unordered_map>

#include "cache/matcher.h"
#include "tiering/reader.h"

namespace ucmd {

// The lookups that missed on this host, and are being put to the shared stores.
//
// A probe asks all the stores at once, in rounds, for the blocks that are nowhere else, and what
// they have becomes a hit through the StoreIndex. It then prefetches the head of that hit. Whoever
// polls it is told that it is pending until that has arrived, or until its deadline.
class Probes {
 public:
  Probes(Locations& locations, Reader& reader)
      : at_(locations), reader_(reader), matcher_(locations.dram, &locations) {}

  void set_deadline(Duration deadline) { deadline_ = deadline; }

  // Both take a prompt up to the end of the part that is wanted, which begins at `start`, and start
  // a probe unless `complete` says that it is all a hit. The first says if the probe is pending,
  // and takes the flags kAfresh and kNoLoad.
  bool poll(const Namespace& space, std::span<const Hash> keys, size_t start, bool complete,
            uint16_t flags, Time now);
  void looked_up(const Namespace& space, std::span<const Hash> keys, size_t start, bool complete,
                 Time now) {
    find_or_start(space, keys, start, complete, true, now);
  }
  // Whether a poll for this part of a prompt has been given up at its deadline.
  bool awaited_in_vain(const Namespace& space, std::span<const Hash> wanted) const;

  // Returns when to call again, and sets `ended` if a probe has.
  Time advance(Time now, bool& ended);
  // Says that a probe may be able to go on.
  void wake() { next_look_ = probes_.empty() ? Time::max() : Time::min(); }
  void land(const RunningJob& job, const Outcome& outcome, Time now);

 private:
  enum class Phase { kFullGroups, kWindows, kReading, kEnded };
  struct Question {
    uint16_t group;
    uint32_t position;
  };
  struct Probe {
    Hash space;
    GroupId first_group;
    std::vector<Hash> keys;  // Those that are wanted, after a few that lead up to them.
    size_t start;
    size_t end;  // No longer prefix can be a hit.
    Time deadline;
    Phase phase = Phase::kFullGroups;
    size_t group = 0;
    size_t cursor = 0;  // The next position to ask for. Windows are asked for backwards.
    size_t round_blocks = 0;
    std::vector<Question> asked{};  // In this round, or else the blocks that are being read.
    uint64_t round = 0;
    Time asked_at{};
    StoreIndex::Stores unanswered = 0;
    Time forget_at = Time::max();
    bool for_load = false;  // Otherwise it only warms the cache, and ends before its reads do.
    bool polled = false;
    bool overdue = false;
  };

  Probe* find_or_start(const Namespace& space, std::span<const Hash> keys, size_t start,
                       bool complete, bool for_load, Time now);
  StoreIndex::Stores readable_stores() const;
  bool missing(const Probe& probe, const Namespace& space, Question block, Time now);
  Time step(uint64_t id, Probe& probe, const Namespace& space, Time now);
  void choose_from_full_groups(Probe& probe, const Namespace& space, Time now);
  void choose_from_windows(Probe& probe, const Namespace& space, Time now);
  void ask(uint64_t id, Probe& probe, const Namespace& space, Time now);
  void prefetch(Probe& probe, const Namespace& space, Time now);
  void warm(const Probe& probe, const Namespace& space, size_t group, size_t begin, size_t end,
            Time now);

  Locations& at_;
  Reader& reader_;
  Matcher matcher_;
  Duration deadline_{};
  std::unordered_map<uint64_t, Probe> probes_;
  size_t running_ = 0;
  size_t running_keys_ = 0;
  uint64_t rounds_ = 0;
  Time next_look_ = Time::max();
};

}  // namespace ucmd
