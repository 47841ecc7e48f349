#include "daemon/ring_server.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "cache/relocation.h"

namespace ucmd {
void RingServer::post(std::function<void()> command) {
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back(std::move(command));
    has_commands_ = true;
  }
  eventfd_write(command_bell_.number(), 1);
}

RingServer::RingServer(const CacheOptions& options)
    : cache_(options), command_bell_(eventfd(0, EFD_CLOEXEC)) {
  cache_.diagnose();
  arena_.pages = options.dram.pages;
  idler_.watch(command_bell_.number(), false);
  thread_ = std::thread([this] { loop(); });
  pthread_setname_np(thread_.native_handle(), "ucmd-rings");
}

RingServer::~RingServer() {
  run([&] { stopping_ = true; });
  thread_.join();
}

void RingServer::configure(const CacheSettings& settings) {
  run([&] {
    cache_.configure(settings);
    for (auto& [id, endpoint] : endpoints_) endpoint.announce_settings(arena_);
  });
}

void RingServer::set_quotas(const std::vector<std::pair<std::string, double>>& quotas) {
  const std::array tiers = run([&] {
    cache_.set_quotas(quotas);
    return std::array{cache_.tier(kDram), cache_.drives() ? &cache_.drives()->tier : nullptr};
  });
  for (Tier* tier : tiers) {
    if (tier == nullptr || quotas.empty()) continue;
    evict_where(*tier, [&](BlockId block, const Entry&) {
      if (tier->quotas()) tier->quotas()->charge(block);
      return false;
    });
  }
}

void RingServer::announce_arena(ArenaSize arena) {
  run([&] {
    arena_ = arena;
    Tier& dram = *cache_.tier(kDram);
    if (dram.pages().total_pages() == arena.pages) dram.forget_lost_pages();
    for (auto& [id, endpoint] : endpoints_) endpoint.announce_settings(arena);
  });
}

uint32_t RingServer::relocate(std::byte* arena) {
  Tier& dram = *cache_.tier(kDram);
  auto block_of = [&](const EntryKey& key) {
    return dram.index().find(cache_.namespaces().of(key).first_group + key.group, key.block);
  };
  Relocation relocation(dram, arena);
  while (run([&] { return relocation.step(block_of); })) continue;
  return run([&] { return dram.pages().stranded_pages(); });
}

void RingServer::adopt(Owners alive) {
  // The reason crosses as text, since ThreadSanitizer cannot see an exception's reference count.
  const auto refusal = run([&]() -> std::optional<std::string> {
    try {
      cache_.adoption().adopt(alive);
      return std::nullopt;
    } catch (const std::runtime_error& error) {
      return error.what();
    }
  });
  if (refusal) throw std::runtime_error(*refusal);
}

void RingServer::narrow_adoption(Owners alive) {
  run([&] { cache_.adoption().narrow_to(alive); });
}

AttachmentId RingServer::attach(int rings_descriptor, int doorbell_descriptor, Owners owner,
                                bool counted) {
  std::call_once(tables_backed_, [&] { cache_.back_tables(); });
  return run([&] {
    const AttachmentId id = next_id_++;
    try {
      Attachment& client = cache_.attach(id, owner);
      client.counted = counted;
      const auto [added, is_new] =
          endpoints_.try_emplace(id, cache_, client, rings_descriptor, doorbell_descriptor);
      added->second.announce_settings(arena_);
      idler_.watch(added->second.doorbell(), true);
    } catch (...) {
      endpoints_.erase(id);
      cache_.detach(id);
      throw;
    }
    return id;
  });
}

bool RingServer::hang_up(AttachmentId id) {
  return run([&] {
    Endpoint& endpoint = endpoints_.at(id);
    endpoint.hang_up();
    // The client shares the doorbell, so closing ours would not take it off the list.
    idler_.forget(endpoint.doorbell());
    return !cache_.attachments().at(id).grants.empty();
  });
}

void RingServer::detach(AttachmentId id) {
  hang_up(id);
  run([&] {
    endpoints_.erase(id);
    cache_.detach(id);
  });
}

void RingServer::add_pool(Place place, const TierOptions& options) {
  run([&] { cache_.add_pool(place, options); });
}

void RingServer::disable_pool(Place place) {
  Tier* pool = run([&] {
    cache_.disable_pool(place);
    return place == kDram ? nullptr : cache_.tier(place);
  });
  if (pool) evict_where(*pool, [](BlockId, const Entry&) { return true; });
}

uint64_t RingServer::evict_where(Tier& tier, const Sweep::Doomed& doomed) {
  Sweep sweep(tier);
  while (run([&] { return sweep.step(doomed); })) continue;
  return sweep.evicted();
}

void RingServer::begin_purge(const std::vector<Hash>& digests, const std::vector<uint64_t>& salts) {
  run([&] {
    cache_.begin_purge(digests, salts);
    if (cache_.tiering()) cache_.tiering()->disown_purged();
  });
}

Purged RingServer::evict_purged(bool list_entries, uint64_t cutoff) {
  Purged purged;
  Namespaces& namespaces = cache_.namespaces();
  Retention& retention = namespaces.retention;
  Drives* drives = run([&] {
    retention.sweeping_to = std::max(retention.sweeping_to, cutoff);
    return cache_.drives();
  });
  auto sweep = [&](Tier& tier) {
    return evict_where(tier, [&](BlockId block, const Entry& entry) {
      auto is_purged = [&](const Entry& each) { return namespaces.is_purging(each.key.space); };
      if (!tier.any_entry(block, is_purged) &&
          !tier.has_refused(tier.index()[block].first_entry, retention)) {
        return false;
      }
      if (!list_entries) return true;
      for_each_shard(namespaces.of(entry.key), entry.key.group, entry.key.block, entry.key.parent,
                     [&](const EntryKey& key) { purged.entries.push_back(key); });
      return true;
    });
  };
  purged.dram_blocks = sweep(*cache_.tier(kDram));
  if (drives) purged.drive_blocks = sweep(drives->tier);
  run([&] { retention.swept_to = retention.sweeping_to; });
  return purged;
}

void RingServer::end_purge(const std::vector<Hash>& digests) {
  run([&] {
    auto& purging = cache_.namespaces().purging;
    for (const Hash& digest : digests) purging.erase(purging.find(digest));
    cache_.namespaces().retention.purged_salts.clear();
  });
}

std::optional<Job> RingServer::next_job(BackendId backend, Duration longest) {
  return cache_.tiering()->at.backends[backend].jobs.pop(longest);
}

void RingServer::finish_job(uint64_t job, Outcome outcome) {
  post([this, job, outcome = std::move(outcome)] {
    cache_.tiering()->finish(job, outcome, Clock::now());
  });
}

uint64_t RingServer::evict_from_drive(BackendId drive,
                                      const std::optional<std::vector<Hash>>& digests,
                                      const std::vector<uint64_t>& salts) {
  std::unordered_set<Hash, HashHasher> doomed;
  if (digests) doomed.insert(digests->begin(), digests->end());
  const Retention retention{.purged_salts = salts};
  Tier& tier = cache_.drives()->tier;
  return evict_where(tier, [&](BlockId block, const Entry& entry) {
    return entry.volume == drive &&
           (!digests || doomed.contains(entry.key.space) ||
            doomed.contains(cache_.namespaces().of(entry.key).family->digest) ||
            tier.has_refused(tier.index()[block].first_entry, retention));
  });
}

void RingServer::ping() {
  run([] {});
}

ServerStats RingServer::stats() {
  return run([&] {
    // A release has no answer, so its client may have gone on to ask for these.
    for (auto& [id, endpoint] : endpoints_) {
      if (!endpoint.has_request()) continue;
      endpoint.serve_backlog(Clock::now());
      note_fault(id, endpoint);
    }
    cache_.count_open_requests();
    ServerStats stats{{},
                      {},
                      cache_.traffic(),
                      cache_.holds().size(),
                      cache_.latencies(),
                      pauses_.longest(),
                      cache_.pins().size(),
                      cache_.pins().bytes(),
                      cache_.pins().limit_bytes()};
    const auto& models = cache_.namespaces().quota_models();
    for (size_t quota = 0; quota < models.size(); ++quota) {
      stats.quota_bytes[models[quota]] = cache_.tier(kDram)->quotas()->used_bytes(quota);
    }
    for (Place place = 0; place < kMaxPlaces; ++place) {
      if (const Tier* tier = cache_.tier(place)) stats.tiers[place] = tier->stats();
    }
    for (const auto& [id, client] : cache_.attachments()) {
      stats.clients[id] = {client.traffic, client.pinned_bytes(kDram)};
    }
    return stats;
  });
}

Recorder::Batch RingServer::drain_recorder(bool keep_recording) {
  return run([&] { return cache_.recorder().drain(keep_recording); });
}

std::vector<std::pair<AttachmentId, std::string>> RingServer::take_faults() {
  const std::lock_guard lock(mutex_);
  return std::exchange(faults_, {});
}

void RingServer::loop() {
  this_thread_must_not_pause = true;
  bool had_clients = false;
  while (!stopping_) {
    const Time now = Clock::now();
    pauses_.turn_ended(now, std::exchange(had_clients, !endpoints_.empty()));
    const Time next_expiry = std::min(cache_.expire(now), cache_.retire(now));
    if (cache_.tiering() && cache_.tiering()->take_progress()) {
      for (auto& [id, endpoint] : endpoints_) endpoint.announce_progress();
    }
    const bool served = serve_rings(now);
    if (has_commands_) {
      run_commands();
    } else if (served) {
      idler_.expect_more(now);
    } else if (next_expiry > now && !idler_.spin()) {
      sleep_until(next_expiry);
    }
  }
}

// One request from each client in turn, so that none can crowd out the others.
bool RingServer::serve_rings(Time now) {
  bool served = false;
  for (auto& [id, endpoint] : endpoints_) {
    if (!endpoint.has_request()) continue;
    endpoint.serve_one(now);
    served = true;
    note_fault(id, endpoint);
  }
  return served;
}

void RingServer::note_fault(AttachmentId id, const Endpoint& endpoint) {
  if (endpoint.fault().empty()) return;
  const std::lock_guard lock(mutex_);
  faults_.emplace_back(id, endpoint.fault());
}

void RingServer::run_commands() {
  std::unique_lock lock(mutex_);
  const auto commands = std::exchange(commands_, {});
  has_commands_ = false;
  lock.unlock();
  for (const auto& command : commands) command();
}

void RingServer::sleep_until(Time deadline) {
  for (auto& [id, endpoint] : endpoints_) endpoint.announce_sleep(true);
  if (std::ranges::none_of(endpoints_, [](auto& each) { return each.second.has_request(); })) {
    pauses_.read(!endpoints_.empty());
    idler_.sleep_until(deadline);
    pauses_.woke(Clock::now());
  }
  for (auto& [id, endpoint] : endpoints_) endpoint.announce_sleep(false);
}

}  // namespace ucmd
