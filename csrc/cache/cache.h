#pragma once

#include <array>
#include <map>
#include <memory>

#include "cache/adoption.h"
#include "cache/grant.h"
#include "cache/holds.h"
#include "cache/matcher.h"
#include "cache/misses.h"
#include "cache/requests.h"
#include "cache/retirement.h"
#include "common/histogram.h"
#include "tiering/tiering.h"

namespace ucmd {

inline constexpr uint8_t kInDram = 1, kOnSsd = 2;

// A lookup's is the daemon's time to answer. A transfer's is from a batch's grant to its commit.
struct Latencies {
  Histogram lookup;
  Histogram load;
  Histogram store;
};

// What one client process has in the cache.
struct Attachment {
  AttachmentId id = kNone;
  Owners owner = 0;
  std::vector<Namespace*> spaces;  // By the id that the client knows. Null once it is closed.
  std::vector<uint32_t> free_space_ids;
  std::vector<Namespace*> closing;  // Closed, but a grant still names them.
  std::map<uint64_t, Grant> grants;
  Traffic traffic;
  bool counted = true;           // A probe's traffic is its own alone.
  bool load_is_request = false;  // No lookup announced its latest load.

  uint64_t pinned_bytes(Place place) const;
};

// What can change while the cache runs.
struct CacheSettings {
  Duration hold_lifetime{};
  bool may_decline = false;  // Whether DRAM's policy may take only the head of a prompt.
  TieringOptions below{};
  double pin_share = 0;
  Duration max_age{};  // Zero for no limit.
};

struct CacheOptions {
  TierOptions dram;
  Duration grant_lifetime;
  CacheSettings settings;
};

// Everything the daemon knows of its contents, and the operations that clients ask for. One
// thread uses it, and passes the time in.
//
// A hit is in DRAM, on a drive or in a shared store, and is always loaded through DRAM. A GPU pool
// holds copies of DRAM's entries, and loses them with it.
class Cache {
 public:
  explicit Cache(const CacheOptions& options);

  void configure(const CacheSettings& settings);
  // See Relocation for what must follow a shrink.
  void resize_dram(uint32_t pages);

  Attachment& attach(AttachmentId id, Owners owner = 0);
  // Only for a client that can no longer touch its pages.
  void detach(AttachmentId id);
  uint32_t open(Attachment& client, NamespaceSpec spec);
  // A later `open` may give the same id. The client's grants in the namespace go on.
  void close(Attachment& client, const Request& request);

  // Calls `answer(reply, usable lengths)` as soon as it is known, and does the book-keeping after.
  template <typename Answer>
  void match(Attachment& client, const Request& request, std::span<const Hash> keys, Time now,
             Answer answer) {
    Namespace& space = space_of(client, request);
    evict_expired(space, keys);
    const uint32_t longest = matcher_.run(space, keys, request);
    const size_t start = matcher_.start(), limit = matcher_.limit();
    if (request.flags & kPolling) {
      const bool pending =
          has_stores() && tiering_->probes.poll(space, keys.first(limit), start,
                                                longest == limit - start, request.flags, now);
      return answer(Reply{pending ? Verdict::kPending : Verdict::kEnd}, std::span<const uint8_t>());
    }
    Reply reply{
        .count = longest, .id = longest > 0 ? holds_.next_id() : 0, .present = matcher_.present()};
    // Only a verdict that is asked for, and could be no, has to wait for the policy.
    const bool judged = request.id != 0 && dram().may_decline() && reply.present < keys.size();
    OpenRequest* open = judged ? requests_.looked_up(space, request, keys, matcher_, now) : nullptr;
    if (open) reply.admitted = requests_.judge(space, *open, now);
    answer(reply, matcher_.usable());
    if (misses_ && client.counted) latencies_.lookup.add(Clock::now() - now);
    if (!judged) open = requests_.looked_up(space, request, keys, matcher_, now);
    record_match(client, space, request, keys.first(limit), open, now);
  }
  void end_request(Attachment& client, const Request& request, Time now) {
    requests_.ended(space_of(client, request), request, now);
  }
  // None of these three counts as a request.
  std::vector<BlockTier> locate(Attachment& client, const Request& request,
                                std::span<const Hash> keys);
  Reply prefetch(Attachment& client, const Request& request, std::span<const Hash> keys, Time now);
  uint32_t pin(Attachment& client, const Request& request, std::span<const Hash> keys, Time now);
  // For each key, kInDram and kOnSsd if that tier has the block in every shard. Windows count only
  // for a model with no full attention.
  std::vector<uint8_t> tiers_of(const Hash& family, std::span<const Hash> keys);
  // Call before reading the traffic.
  void count_open_requests() { requests_.count_all(); }
  // Empty if `source` is no namespace of the client's family.
  std::vector<std::byte> slices_of(Attachment& client, const Request& request);
  // Serves a kAcquire or a kReserve. A kOtherSource sets `source`.
  Reply grant(Attachment& client, const Request& request, std::span<const Hash> keys, Time now,
              std::vector<Placement>& placements, Hash* source = nullptr);
  Reply commit(Attachment& client, const Request& request, Time now);
  void release(Attachment& client, uint64_t grant_id);
  // Ends holds and makes grants stale as they fall due. Returns when to call again.
  Time expire(Time now);
  // Does a slice of the work of ending namespaces. Returns when to call again.
  Time retire(Time now) { return retirement_.advance(now); }
  // Adds these to the namespaces that are `purging`. They then take no store, not even one that is
  // under way, and a daemon that adopts the arena drops their entries. The salts take no store
  // either.
  void begin_purge(std::span<const Hash> digests, std::span<const uint64_t> salts);

  // Turns on the causes of misses, and the latencies, which a simulation has no use for.
  void diagnose();
  // Each is a model, as in Namespaces, and its share of DRAM and of the drives.
  void set_quotas(const std::vector<std::pair<std::string, double>>& quotas);
  // Backs the tables that a first request would touch all over. Any thread may call it.
  void back_tables() {
    requests_.back_tables();
    if (misses_) misses_->back_table();
  }
  void add_pool(Place place, const TierOptions& options);
  // No grant names the pool from now on. Its blocks are the caller's to evict.
  void disable_pool(Place place);

  Holds& holds() { return holds_; }
  PinnedPrefixes& pins() { return pins_; }
  Recorder& recorder() { return requests_.recorder(); }
  Tier* tier(Place place) { return place < kMaxPlaces ? tiers_[place].get() : nullptr; }
  // Each is null if the daemon has never had such backends.
  Tiering* tiering() { return tiering_.get(); }
  Drives* drives() { return tiering_ ? tiering_->at.drives.get() : nullptr; }
  bool has_stores() const { return tiering_ && tiering_->has_stores(); }
  Adoption& adoption() { return adoption_; }
  Namespaces& namespaces() { return namespaces_; }
  const std::map<AttachmentId, Attachment>& attachments() const { return attachments_; }
  const Traffic& traffic() const { return traffic_; }
  const Latencies& latencies() const { return latencies_; }

 private:
  Tier& dram() { return *tiers_[kDram]; }
  static Namespace& space_of(const Attachment& client, const Request& request);
  std::array<Traffic*, 3> books(Attachment& client, Namespace& space) {
    return {client.counted ? &traffic_ : &probes_traffic_, &client.traffic, &space.traffic};
  }
  bool is_purging(const Namespace& space, uint64_t salt) const {
    return namespaces_.is_purging(space) || namespaces_.retention.purges(salt);
  }
  void start_using(Drives& drives);
  void apply_quotas(Tier& tier);
  void evict_expired(const Namespace& space, std::span<const Hash> keys);
  BlockTier tier_of(const Namespace& space, size_t group, const Hash& key);
  void count_lookup(const Hash& digest, const LookupCounts& counts);
  void record_match(Attachment& client, Namespace& space, const Request& request,
                    std::span<const Hash> keys, OpenRequest* open, Time now);
  void finish_closing(Attachment& client);
  void regroup(const Namespace& space, GroupId old_first_group);
  void follow_eviction(BlockId victim);
  Verdict consult_tiering(const Chain& chain, const Grant& grant, Verdict verdict);
  // Returns how many entries DRAM has gained.
  uint32_t publish(Attachment& client, Grant& grant);

  std::array<std::unique_ptr<Tier>, kMaxPlaces> tiers_;
  uint32_t serving_pools_ = 0;  // A bit for each place.
  bool any_parts_ = false;      // Spares other models a search at every eviction.
  Namespaces namespaces_;
  PinnedPrefixes pins_;
  double pin_share_ = 0;
  std::vector<double> quota_shares_;
  Adoption adoption_;
  Retirement retirement_{namespaces_};
  std::unique_ptr<Tiering> tiering_;
  Holds holds_;
  Matcher matcher_;
  Requests requests_;
  Duration grant_lifetime_;
  Time next_stale_grant_ = Time::max();
  std::map<AttachmentId, Attachment> attachments_;
  Traffic traffic_;
  Traffic probes_traffic_;
  Latencies latencies_;
  std::unique_ptr<Misses> misses_;
};

}  // namespace ucmd
