#include "bindings/server.h"

#include "daemon/namespace_list.h"

namespace ucmd::bindings {

nb::dict to_dict(const TierStats& tier) {
  nb::dict dict;
  dict["capacity_bytes"] = tier.capacity_bytes;
  dict["used_bytes"] = tier.used_bytes;
  dict["payload_bytes"] = tier.payload_bytes;
  dict["held_bytes"] = tier.held_bytes;
  dict["blocks"] = tier.blocks;
  dict["evicted_blocks"] = tier.evicted_blocks;
  dict["loaded_blocks"] = tier.loaded_blocks;
  dict["history_bytes"] = tier.history_bytes;
  dict["history_limit_bytes"] = tier.history_limit_bytes;
  return dict;
}

namespace {

using bindings::to_dict;

nb::dict to_dict(const Traffic& traffic) {
  nb::dict dict;
  dict["lookups"] = traffic.lookups;
  dict["handoffs"] = traffic.handoffs;
  dict["engine_blocks"] = traffic.engine_blocks;
  dict["requested_blocks"] = traffic.requested_blocks;
  dict["hit_blocks"] = traffic.hit_blocks;
  dict["searched_blocks"] = traffic.searched_blocks;
  dict["loaded_blocks"] = traffic.loaded_blocks;
  dict["loaded_bytes"] = traffic.loaded_bytes;
  dict["stored_blocks"] = traffic.stored_blocks;
  dict["stored_bytes"] = traffic.stored_bytes;
  dict["essential_blocks"] = traffic.essential_blocks;
  dict["declined_stores"] = traffic.declined_stores;
  dict["saved_tokens"] = traffic.saved_tokens;
  constexpr const char* kCauses[kMissCauses] = {"never_stored", "evicted", "other_namespace",
                                                "incomplete",   "damaged", "too_slow"};
  nb::dict misses;
  for (size_t cause = 0; cause < kMissCauses; ++cause)
    misses[kCauses[cause]] = traffic.misses[cause];
  dict["missed_blocks"] = misses;
  return dict;
}

nb::tuple to_tuple(const Histogram& times) {
  return nb::make_tuple(std::vector(times.buckets.begin(), times.buckets.end()),
                        std::chrono::duration<double>(times.total).count());
}

nb::dict to_dict(const ClientStats& client) {
  nb::dict dict = to_dict(client.traffic);
  dict["held_bytes"] = client.held_bytes;
  return dict;
}

void add_usage(nb::dict& dict, const Usage& dram, const Usage& lower) {
  dict["entries"] = dram.entries;
  dict["payload_bytes"] = dram.payload_bytes;
  dict["ssd_entries"] = lower.entries;
  dict["ssd_payload_bytes"] = lower.payload_bytes;
}

nb::dict to_dict(const NamespaceStats& space) {
  nb::dict dict = to_dict(space.traffic);
  dict["digest"] = nb::bytes(&space.digest, sizeof(Hash));
  dict["description"] = nb::bytes(space.description.data(), space.description.size());
  dict["family"] = nb::bytes(&space.family, sizeof(Hash));
  dict["serial"] = space.serial;
  dict["quota"] = space.quota;
  dict["private"] = space.is_private;
  dict["clients"] = space.clients;
  add_usage(dict, space.dram, space.lower);
  return dict;
}

nb::tuple namespaces_of(RingServer& server, size_t most, size_t most_bytes) {
  const NamespaceList list = [&] {
    const ReleasedGil unlocked;
    return list_namespaces(server, most, most_bytes);
  }();
  nb::list listed;
  for (const NamespaceStats& space : list.listed) listed.append(to_dict(space));
  nb::dict unlisted;
  unlisted["count"] = list.unlisted;
  add_usage(unlisted, list.unlisted_dram, list.unlisted_lower);
  return nb::make_tuple(listed, unlisted);
}

template <typename Key, typename Value>
nb::dict to_dict(const std::map<Key, Value>& map) {
  nb::dict dict;
  for (const auto& [key, value] : map) dict[nb::int_(key)] = to_dict(value);
  return dict;
}

nb::dict stats_of(RingServer& server) {
  const ServerStats stats = [&] {
    const ReleasedGil unlocked;
    return server.stats();
  }();
  nb::dict dict;
  dict["tiers"] = to_dict(stats.tiers);
  dict["clients"] = to_dict(stats.clients);
  dict["longest_pause_seconds"] = std::chrono::duration<double>(stats.longest_pause).count();
  dict["traffic"] = to_dict(stats.traffic);
  dict["holds"] = stats.holds;
  dict["pins"] = nb::make_tuple(stats.pins, stats.pinned_bytes, stats.pin_limit_bytes);
  nb::dict quotas;
  for (const auto& [model, bytes] : stats.quota_bytes) quotas[model.c_str()] = bytes;
  dict["quota_bytes"] = quotas;
  nb::dict latencies;
  latencies["lookup"] = to_tuple(stats.latencies.lookup);
  latencies["load"] = to_tuple(stats.latencies.load);
  latencies["store"] = to_tuple(stats.latencies.store);
  dict["latencies"] = latencies;
  return dict;
}

nb::dict to_dict(const Recorder::Note& note) {
  constexpr const char* kKinds[] = {"lookup", "load", "store", "end"};
  nb::dict dict;
  dict["kind"] = kKinds[static_cast<size_t>(note.kind)];
  dict["seconds"] = std::chrono::duration<double>(note.time.time_since_epoch()).count();
  dict["namespace"] = nb::bytes(&note.space, sizeof(Hash));
  dict["block_bytes"] = note.position_bytes;
  dict["keys"] = nb::bytes(note.keys.data(), note.keys.size() * sizeof(Hash));
  dict["parent"] = nb::bytes(note.parent ? &*note.parent : nullptr, note.parent ? sizeof(Hash) : 0);
  dict["request"] = note.request;
  dict["engine_keys"] = note.engine_keys;
  dict["loadable_keys"] = note.loadable_keys;
  std::vector<std::pair<uint32_t, std::vector<uint32_t>>> groups;
  for (const GroupSpec& group : note.groups) groups.emplace_back(group.window, group.shard_bytes);
  dict["groups"] = groups;
  dict["reply_tokens"] = note.reply_tokens;
  dict["keys_before"] = note.keys_before;
  dict["decoded_keys"] = note.decoded_keys;
  dict["task"] = nb::bytes(note.task.data(), note.task.size());
  return dict;
}

nb::tuple drain_recorder(RingServer& server, bool keep_recording) {
  const Recorder::Batch batch = [&] {
    const ReleasedGil unlocked;
    return server.drain_recorder(keep_recording);
  }();
  nb::list notes;
  for (const Recorder::Note& note : batch.notes) notes.append(to_dict(note));
  return nb::make_tuple(notes, batch.dropped);
}

nb::tuple evict_purged(RingServer& server, bool list_entries, uint64_t cutoff) {
  constexpr size_t kEntriesPerBatch = 1024;
  const Purged purged = [&] {
    const ReleasedGil unlocked;
    return server.evict_purged(list_entries, cutoff);
  }();
  nb::list batches;
  for (size_t first = 0; first < purged.entries.size(); first += kEntriesPerBatch) {
    const auto begin = purged.entries.begin() + first;
    const std::vector batch(begin,
                            begin + std::min(kEntriesPerBatch, purged.entries.size() - first));
    batches.append(nb::bytes(batch.data(), batch.size() * sizeof(EntryKey)));
  }
  return nb::make_tuple(purged.dram_blocks, purged.drive_blocks, batches);
}

nb::list pins_of(RingServer& server) {
  const auto pins = [&] {
    const ReleasedGil unlocked;
    return server.with_cache([](Cache& cache) { return cache.pins().list(); });
  }();
  nb::list all;
  for (const auto& [id, space, blocks, bytes, until] : pins) {
    all.append(nb::make_tuple(id, nb::bytes(&space, sizeof space), blocks, bytes, until));
  }
  return all;
}

}  // namespace

void bind_server(nb::module_& module) {
  module.def("policy_names", &policy_names);

  nb::class_<TierOptions>(module, "TierOptions")
      .def(nb::init<int, uint32_t, uint32_t, std::string, std::optional<uint64_t>,
                    std::vector<uint32_t>>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("history").none() = nb::none(),
           nb::arg("volumes") = std::vector<uint32_t>());

  nb::class_<RingServer> server(module, "RingServer");
  bind_tiering(module, server);
  bind_change_feed(module, server);
  bind_erasure(module);
  nb::class_<CacheSettings>(module, "CacheSettings")
      .def("__init__", [](CacheSettings* self, double hold_seconds, bool may_decline,
                          const TieringOptions& below, double pin_share, double max_age_seconds) {
        new (self) CacheSettings{from_seconds(hold_seconds), may_decline, below, pin_share,
                                 from_seconds(max_age_seconds)};
      });
  server
      .def("__init__",
           [](RingServer* self, const TierOptions& dram, double grant_seconds,
              const CacheSettings& settings) {
             new (self) RingServer({dram, from_seconds(grant_seconds), settings});
           })
      .def("configure", &RingServer::configure, WithoutGil())
      .def(
          "resize_dram",
          [](RingServer& self, uint32_t pages) {
            self.with_cache([&](Cache& cache) { cache.resize_dram(pages); });
          },
          WithoutGil())
      .def(
          "announce_arena",
          [](RingServer& self, uint32_t pages, uint32_t epoch) {
            self.announce_arena({pages, epoch});
          },
          WithoutGil())
      .def(
          "relocate",
          [](RingServer& self, const Handle<Mapping>& arena) {
            return self.relocate(arena->data());
          },
          WithoutGil())
      .def("pins", &pins_of)
      .def(
          "unpin",
          [](RingServer& self, uint64_t id) {
            return self.with_cache([&](Cache& cache) { return cache.pins().unpin(id); });
          },
          WithoutGil())
      .def("adopt", &RingServer::adopt, WithoutGil())
      .def("narrow_adoption", &RingServer::narrow_adoption, WithoutGil())
      .def("ping", &RingServer::ping, WithoutGil())
      .def("begin_purge",
           [](RingServer& self, const nb::bytes& packed, const std::vector<uint64_t>& salts) {
             const auto digests = to_digests(packed);
             const ReleasedGil unlocked;
             self.begin_purge(digests, salts);
           })
      .def("evict_purged", &evict_purged)
      .def("end_purge",
           [](RingServer& self, const nb::bytes& packed) {
             const auto digests = to_digests(packed);
             const ReleasedGil unlocked;
             self.end_purge(digests);
           })
      .def("set_quotas", &RingServer::set_quotas, WithoutGil())
      .def("attach", &RingServer::attach, WithoutGil())
      .def("hang_up", &RingServer::hang_up, WithoutGil())
      .def("detach", &RingServer::detach, WithoutGil())
      .def("add_pool", &RingServer::add_pool, WithoutGil())
      .def("disable_pool", &RingServer::disable_pool, WithoutGil())
      .def("take_faults", &RingServer::take_faults)
      .def("drain_recorder", &drain_recorder)
      .def("namespaces", &namespaces_of, nb::arg("most") = SIZE_MAX,
           nb::arg("most_bytes") = SIZE_MAX)
      .def("stats", &stats_of);
}

}  // namespace ucmd::bindings
