#pragma once

#include <functional>
#include <map>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "cache/change_feed.h"
#include "cache/entry_table.h"
#include "cache/traffic.h"
#include "common/waiting.h"
#include "ipc/protocol.h"

namespace ucmd {

struct Usage {
  uint64_t entries = 0;
  uint64_t payload_bytes = 0;

  void operator+=(const Usage& other) {
    entries += other.entries;
    payload_bytes += other.payload_bytes;
  }
};

struct Namespace;

// The namespaces that hold one model, each split over shards in its own way. They have the same
// groups, and so the same blocks in every index: a block that one has stored is a hit for all. A
// namespace that names no family is alone in one that has its own digest.
struct Family {
  Hash digest;
  GroupId first_group;
  std::vector<Namespace*> members{};
};

struct Namespace {
  NamespaceSpec spec;
  Family* family = nullptr;
  GroupId first_group = kNone;            // The family's. Its groups have consecutive ids.
  std::string slices{};                   // The line of its description that names the family.
  std::vector<uint32_t> shards_needed{};  // Per group: a block is whole with this many entries.
  std::vector<uint64_t> group_bytes{};    // Per group: one block, over all shards.
  uint64_t position_bytes = 0;            // Their sum.
  uint64_t attachments = 0;               // Whatever has it open: clients, and parts of the daemon.
  Usage dram{};
  Usage lower{};
  uint32_t block_tokens = 0;
  bool is_private = false;  // Its blocks stay in memory, and go with its last client.
  uint64_t serial = 0;      // In the order of opening.
  Traffic traffic{};
  std::optional<size_t> quota{};  // Among `quota_models`.
  EntryId note = kNone;           // Its spec, for the next daemon, while it has entries in DRAM.
  uint64_t unnoted_entries = 0;   // How many it has gained since it last had a note.

  // Retirement keeps these.
  uint64_t clients = 0;
  bool had_client = false;  // Of this daemon.
  bool ending = false;
  std::optional<Time> idle_since{};
};

// The namespaces that a client has open or that have entries. The others are forgotten.
class Namespaces {
 public:
  explicit Namespaces(EntryTable& notes) : notes_(notes) {}

  // A known namespace gains the names in `spec`. Pass `note` if the spec was read from it.
  Namespace& open(NamespaceSpec spec, EntryId note = kNone);
  void close(Namespace& space);
  const Namespace& of(const EntryKey& key) const { return by_digest_.at(key.space); }
  Namespace* find(const Hash& digest);
  const Namespace* find(const Hash& digest) const;
  // Some member of a family, or null if it is forgotten.
  const Namespace* of_family(const Hash& digest) const;
  // The same. An id comes back only once four billion others have been given out.
  Namespace* of_group(GroupId group) const {
    const auto found = by_group_.find(group);
    return found == by_group_.end() ? nullptr : found->second->members.front();
  }
  // The namespace of a key that was read back from storage, or null if none has such an entry.
  const Namespace* vouch_for(const EntryKey& key) const;
  void entry_added(const EntryKey& key, Usage Namespace::* tier);
  void entry_removed(const EntryKey& key, Usage Namespace::* tier);
  // Visits so many, from this serial on, and returns where to go on unless those were the last.
  std::optional<uint64_t> for_some(uint64_t serial, size_t count,
                                   const std::function<void(Namespace&)>& visit);
  // Tries again to give it a note, if it has entries in DRAM and had to do without.
  void renew_note(Namespace& space);
  // A purge names the family too, which covers the members that it could not know of.
  bool is_purging(const Namespace& space) const {
    return !purging.empty() &&
           (purging.contains(space.spec.digest) || purging.contains(space.family->digest));
  }
  bool is_purging(const Hash& digest) const {
    const Namespace* space = purging.empty() ? nullptr : find(digest);
    return space ? is_purging(*space) : purging.contains(digest);
  }
  // Adds it to `purging`, and removes its note.
  void begin_purge(const Hash& digest);

  // For each quota, a name or a model as JSON writes it, with no quotes.
  void set_quota_models(std::vector<std::string> models);
  const std::vector<std::string>& quota_models() const { return quota_models_; }
  std::optional<size_t> quota_of(GroupId group) const;

  // Told of each entry that DRAM or the lower tier gains, and of each that fails its checksum.
  std::function<void(const Namespace&, const Hash& block)> on_added = [](auto&, auto&) {};
  std::function<void(const Namespace&, const Hash& block)> on_damaged = on_added;
  // Told when a namespace has joined a family. Its blocks still have their old groups.
  std::function<void(const Namespace&, GroupId old_first_group)> on_regrouped;
  // Told when the description of a namespace has gained names or labels.
  std::function<void(const Namespace&)> on_renamed = [](const Namespace&) {};
  // The digests that are being purged. Their blocks must not move between tiers meanwhile.
  std::unordered_multiset<Hash, HashHasher> purging;
  Retention retention;
  ChangeFeed changes;
  bool some_closed = false;  // Since Retirement last looked.

 private:
  Namespace& add(NamespaceSpec spec);
  void join_family(Namespace& space);
  void leave_family(Namespace& space);
  GroupId take_group_ids(size_t count);
  void learn_names(Namespace& space, std::string_view offered);
  void assign_quota(Namespace& space);
  void write_note(Namespace& space);
  EntryId displace_notes(const Namespace& space, std::span<const std::byte> note);
  void remove_note(Namespace& space);
  void forget_if_unused(Namespace& space);

  EntryTable& notes_;
  std::vector<std::string> quota_models_;
  std::unordered_map<Hash, Namespace, HashHasher> by_digest_;
  std::unordered_map<Hash, Family, HashHasher> families_;
  std::unordered_map<GroupId, Family*> by_group_;
  std::map<uint64_t, Namespace*> by_serial_;
  std::unordered_set<Namespace*> noted_;
  uint64_t next_serial_ = 0;
  GroupId next_group_ = 0;
};

}  // namespace ucmd
