// What the daemon needs to serve its backends.

#include "bindings/server.h"

namespace ucmd::bindings {
namespace {

template <typename Work>
auto with_tiering(RingServer& server, Work work) {
  const ReleasedGil unlocked;
  return server.with_cache([&](Cache& cache) { return work(*cache.tiering()); });
}

// Makes a method of the server from a function of its tiering core.
template <typename Result, typename... Arguments>
auto method(Result (*function)(Tiering&, Arguments...)) {
  return [function](RingServer& server, Arguments... arguments) {
    return with_tiering(server, [&](Tiering& tiering) { return function(tiering, arguments...); });
  };
}

template <typename T>
nb::bytes to_bytes(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

nb::dict backend_stats(RingServer& server, BackendId id) {
  const auto [counts, allowance, backlog, used_bytes,
              jobs] = with_tiering(server, [&](Tiering& tiering) {
    const Backend& backend = tiering.at.backends[id];
    const uint64_t pages =
        tiering.at.backends.is_drive(id) ? tiering.at.drives->tier.pages(id).used_pages() : 0;
    uint64_t oldest = tiering.at.backends.next_job();
    for (const auto& [job_id, job] : tiering.at.backends.running()) {
      if (job.backend == id && !job.moves.empty()) oldest = std::min(oldest, job_id);
    }
    return std::tuple(backend.counts, backend.write_allowance, tiering.writer.backlog(id),
                      pages * kDrivePageBytes, std::pair(oldest, tiering.at.backends.next_job()));
  });
  nb::dict dict;
  dict["used_bytes"] = used_bytes;
  dict["read_entries"] = counts.read_entries;
  dict["read_bytes"] = counts.read_bytes;
  dict["written_entries"] = counts.written_entries;
  dict["written_bytes"] = counts.written_bytes;
  dict["damaged_entries"] = counts.damaged_entries;
  dict["write_allowance"] = allowance;
  dict["oldest_job"] = jobs.first;
  dict["next_job"] = jobs.second;
  dict["sweeping"] = backlog.sweeping;
  dict["next_ticket"] = backlog.next_ticket;
  dict["settled_ticket"] = backlog.settled_ticket;
  dict["queued_blocks"] = backlog.blocks;
  dict["queued_bytes"] = backlog.bytes;
  dict["dropped_blocks"] = backlog.dropped_blocks;
  return dict;
}

nb::object next_job(RingServer& server, BackendId backend, double seconds) {
  constexpr const char* kKinds[kJobKinds] = {"exists", "touch", "read", "write"};
  const auto job = [&] {
    const ReleasedGil unlocked;
    return server.next_job(backend, from_seconds(seconds));
  }();
  if (!job) return nb::none();
  nb::dict arguments;
  arguments["entries"] = to_bytes(job->entries);
  arguments["places"] = to_bytes(job->places);
  arguments["stamps"] = to_bytes(job->stamps);
  arguments["cutoff"] = job->cutoff;
  arguments["before"] = to_bytes(job->before);
  arguments["leading"] = job->leading;
  nb::list specs;
  for (const auto& [digest, packed] : job->specs) specs.append(to_bytes(packed));
  arguments["specs"] = specs;
  return nb::make_tuple(job->id, kKinds[static_cast<size_t>(job->kind)], arguments);
}

void restore(RingServer& server, BackendId drive, const nb::sequence& pairs) {
  std::vector<Row> rows;
  for (const nb::handle pair : pairs) {
    const auto [key, value] = nb::cast<std::pair<nb::bytes, nb::bytes>>(pair);
    rows.emplace_back(std::string(key.c_str(), key.size()),
                      std::string(value.c_str(), value.size()));
  }
  with_tiering(server, [&](Tiering& tiering) { tiering.at.drives->catalog.restore(drive, rows); });
}

nb::list take_changes(RingServer& server, BackendId drive) {
  nb::list pairs;
  for (const auto& [key, value] : with_tiering(server, [&](Tiering& tiering) {
         return tiering.at.drives->catalog.take_changes(drive);
       })) {
    pairs.append(
        nb::make_tuple(nb::bytes(key.data(), key.size()), nb::bytes(value.data(), value.size())));
  }
  return pairs;
}

void forget_drive(RingServer& server, BackendId drive) {
  server.with_cache([&](Cache& cache) { cache.drives()->catalog.keep_rows(drive, true); });
  server.evict_from_drive(drive, std::nullopt, {});
  server.with_cache([&](Cache& cache) { cache.drives()->catalog.keep_rows(drive, false); });
}

std::vector<std::pair<uint64_t, uint64_t>> free_ranges(Tiering& tiering, BackendId drive,
                                                       uint64_t offset) {
  constexpr size_t kMostRanges = 1024;
  std::vector<std::pair<uint64_t, uint64_t>> ranges;
  const auto& pages = tiering.at.drives->tier.pages(drive);
  for (const Extent hole : pages.holes_after(offset / kDrivePageBytes, kMostRanges)) {
    ranges.emplace_back(uint64_t{hole.first} * kDrivePageBytes,
                        uint64_t{hole.count} * kDrivePageBytes);
  }
  return ranges;
}

}  // namespace

void bind_tiering(nb::module_& module, nb::class_<RingServer>& server) {
  module.attr("MAX_DRIVES") = kMaxDrives;
  module.attr("FIRST_STORE") = kFirstStore;
  module.attr("MAX_STORES") = kMaxStores;
  module.attr("DRIVE_PAGE_BYTES") = kDrivePageBytes;
  module.attr("ROWS_PER_BATCH") = kRowsPerBatch;
  module.attr("DAMAGED") = kDamagedBytes;
  module.attr("FAILED") = kFailed;
  nb::class_<TieringOptions>(module, "TieringOptions")
      .def(
          "__init__",
          [](TieringOptions* self, std::optional<TierOptions> drives, uint64_t max_drive_entries,
             StoreIndex::Stores stores, double probe_seconds) {
            new (self)
                TieringOptions{drives, max_drive_entries, stores, from_seconds(probe_seconds)};
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg());

  server.def("backend_stats", &backend_stats)
      .def("drives_stats",
           [](RingServer& self) {
             return to_dict(with_tiering(
                 self, [](Tiering& tiering) { return tiering.at.drives->tier.stats(); }));
           })
      .def("next_job", &next_job)
      .def(
          "finish_job",
          [](RingServer& self, uint64_t job, std::vector<int64_t> results,
             std::vector<uint64_t> checksums, const nb::bytes& packed,
             const std::vector<nb::bytes>& packed_specs) {
            std::vector<Stamp> stamps(packed.size() / sizeof(Stamp));
            std::ranges::copy(view_of(packed).first(stamps.size() * sizeof(Stamp)),
                              std::as_writable_bytes(std::span(stamps)).begin());
            Outcome outcome{std::move(results), std::move(checksums), std::move(stamps)};
            for (const nb::bytes& spec : packed_specs) {
              outcome.siblings.push_back(NamespaceSpec::unpack(view_of(spec)));
            }
            self.finish_job(job, std::move(outcome));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg("stamps") = nb::bytes(""),
          nb::arg("siblings") = nb::list())
      .def("set_service",
           method(+[](Tiering& tiering, BackendId id, bool readable, bool writable, bool resting) {
             tiering.set_service(id, readable, writable, resting);
           }))
      .def("set_worker", method(+[](Tiering& tiering, BackendId id, Owners owner) {
             tiering.at.backends[id].owner = owner;
           }))
      .def("allow_writes", method(+[](Tiering& tiering, BackendId id, uint64_t bytes) {
             tiering.at.backends[id].write_allowance = bytes;
           }))
      .def("sweep", method(+[](Tiering& tiering, BackendId id) { tiering.writer.sweep(id); }))
      .def("abandon_jobs",
           method(+[](Tiering& tiering, BackendId id) { tiering.abandon(id, Clock::now()); }))
      .def("restore", &restore)
      .def("end_restore", method(+[](Tiering& tiering, BackendId drive) {
             return tiering.at.drives->catalog.end_restore(drive);
           }))
      .def("take_changes", &take_changes)
      .def("forget_drive", &forget_drive, WithoutGil())
      .def(
          "evict_from_drive",
          [](RingServer& self, BackendId drive, const std::optional<nb::bytes>& packed,
             const std::vector<uint64_t>& salts) {
            const auto digests = packed ? std::optional(to_digests(*packed)) : std::nullopt;
            const ReleasedGil unlocked;
            return self.evict_from_drive(drive, digests, salts);
          },
          nb::arg(), nb::arg().none(), nb::arg())
      .def("forget_shared",
           [](RingServer& self, const nb::bytes& packed) {
             const auto digests = to_digests(packed);
             with_tiering(self, [&](Tiering& tiering) {
               for (const Hash& digest : digests) tiering.at.forget_shared(digest);
             });
           })
      .def("drive_releases", method(+[](Tiering& tiering, BackendId drive) {
             return tiering.at.drives->tier.pages(drive).releases();
           }))
      .def("free_ranges", method(&free_ranges));
}

}  // namespace ucmd::bindings
