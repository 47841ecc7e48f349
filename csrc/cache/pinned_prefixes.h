#pragma once

#include <map>
#include <unordered_map>

#include "cache/namespaces.h"
#include "cache/tier.h"

namespace ucmd {

// What users call pins: claims on a prefix that last until a given time. They cover blocks that
// have yet to be stored too, and together they have only a share of DRAM.
//
// Each has a note in the entry table, from which the next daemon takes it over.
class PinnedPrefixes {
 public:
  struct Summary {
    uint64_t id;
    Hash space;
    uint64_t blocks;
    uint64_t bytes;
    uint64_t until;  // On the wall clock, in milliseconds.
  };

  PinnedPrefixes(Tier& dram, Namespaces& namespaces) : dram_(dram), namespaces_(namespaces) {}

  static uint64_t id_of(const Namespace& space, std::span<const Hash> keys) {
    return keys.empty() ? 0 : scramble(keys.back(), scramble(space.family->digest));
  }
  // Replaces any pin of the same keys. Returns how many of the leading ones there was room for.
  size_t pin(const Namespace& space, std::span<const Hash> keys, uint64_t salt, uint64_t until) {
    return add({space.spec.digest, id_of(space, keys), salt, until}, keys);
  }
  bool unpin(uint64_t id);
  // Ends those of the namespaces and the salts that are being purged.
  void end_purged();
  // Ends pins, those that would end soonest first, until the rest fit in this share.
  void set_share(double share);
  // Takes a note of the last daemon's, once the namespaces are known.
  void adopt(EntryId note);
  // Returns when to call again.
  Time expire(Time now);

  bool covers(BlockId block) const { return charges_.contains(block); }
  size_t size() const { return pins_.size(); }
  uint64_t bytes() const { return bytes_; }
  uint64_t limit_bytes() const { return share_ * dram_.capacity_bytes(); }
  std::vector<Summary> list() const;

 private:
  struct Header {  // Of a note, before its keys. This is a stored format.
    Hash space;
    uint64_t id;
    uint64_t salt;
    uint64_t until;
  };
  struct Pinned {
    Header header;
    Namespace* space;  // Kept open.
    size_t blocks;
    EntryId note;
    uint64_t bytes = 0;
    std::vector<BlockId> claims{};
  };
  struct Charge {  // A block counts once, however many pins have it.
    uint32_t pins;
    uint64_t bytes;
  };

  size_t add(const Header& header, std::span<const Hash> keys);
  size_t affordable(const Namespace& space, std::span<const Hash> keys) const;
  uint64_t block_bytes(const Namespace& space, size_t group) const;
  void release(Pinned& pinned);

  Tier& dram_;
  Namespaces& namespaces_;
  double share_ = 1;
  uint64_t bytes_ = 0;
  std::unordered_map<uint64_t, Pinned> pins_;
  std::set<std::pair<uint64_t, uint64_t>> by_end_;  // (until, id)
  std::unordered_map<BlockId, Charge> charges_;
  Time next_look_ = Time::max();
};

}  // namespace ucmd
