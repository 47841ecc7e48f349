#pragma once

#include "cache/grant.h"
#include "cache/pinned_prefixes.h"
#include "tiering/probes.h"
#include "tiering/writer.h"

namespace ucmd {

struct TieringOptions {
  std::optional<TierOptions> drives{};  // A volume of no pages is a number that is not in use.
  uint64_t max_drive_entries = 0;
  StoreIndex::Stores stores = 0;
  Duration probe_deadline{};
};

// Everything below DRAM, as the cache sees it. It decides what is read and written, where and in
// which order, and never waits: each backend's worker process carries out its jobs.
class Tiering {
 public:
  Tiering(Tier& dram, Namespaces& namespaces, const PinnedPrefixes& pins);

  // A backend that goes must have been abandoned, and a drive's blocks evicted.
  void configure(const TieringOptions& options, Duration hold_lifetime);

  Locations at;
  Reader reader;
  Writer writer;
  Probes probes;

  bool has_stores() const { return !at.backends.stores().empty(); }
  // Asks for the blocks that follow a load's grant. Returns whether the first is on its way.
  bool read_ahead(const Chain& chain, size_t position);
  // Tells the drives' policy of a store's leading keys.
  void offered(const Chain& chain, size_t count);
  // Makes the running jobs and the stores' answers of no use to the namespaces that are being
  // purged.
  void disown_purged();

  // Starts what can be started, and returns when to call again.
  Time advance(Time now);
  // Whether a client that was told to wait should ask again, since the last call.
  bool take_progress() { return std::exchange(progressed_, false); }
  void finish(uint64_t job, Outcome outcome, Time now);
  void set_service(BackendId backend, bool readable, bool accepts_writes, bool resting);
  // Fails a backend's jobs. Only once its worker has exited.
  void abandon(BackendId backend, Time now);

 private:
  bool spill();

  const PinnedPrefixes& pins_;
  BlockId spill_at_ = 0;
  bool nothing_to_spill_ = false;  // In this turn, or else one store could search for every block.
  bool progressed_ = false;
};

}  // namespace ucmd
