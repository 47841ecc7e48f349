#include "bindings/server.h"

namespace ucmd::bindings {
namespace {

template <typename Work>
auto with_lower(RingServer& server, Work work) {
  const ReleasedGil unlocked;
  return server.with_lower(work);
}

nb::dict lower_stats_of(RingServer& server) {
  const LowerStats stats = with_lower(server, [](LowerTier& lower) { return lower.stats(); });
  nb::list volumes;
  for (const VolumeStats& volume : stats.volumes) {
    nb::dict dict;
    dict["used_bytes"] = volume.used_bytes;
    dict["read_bytes"] = volume.read_bytes;
    dict["written_bytes"] = volume.written_bytes;
    dict["damaged_entries"] = volume.damaged_entries;
    dict["write_allowance"] = volume.write_allowance;
    dict["stalled"] = volume.stalled[kReading] || volume.stalled[kWriting];
    volumes.append(dict);
  }
  nb::dict backlog;
  backlog["sweeps_due"] = stats.backlog.sweeps_due;
  backlog["sweeps_done"] = stats.backlog.sweeps_done;
  backlog["blocks_queued"] = stats.backlog.blocks_queued;
  backlog["blocks_settled"] = stats.backlog.blocks_settled;
  backlog["writable"] = stats.backlog.writable;
  nb::dict dict = to_dict(stats.tier);
  dict["unwritten_bytes"] = stats.backlog.bytes;
  dict["skipped_blocks"] = stats.skipped_blocks;
  dict["backlog"] = backlog;
  dict["volumes"] = volumes;
  return dict;
}

void restore(RingServer& server, size_t volume, const nb::sequence& pairs) {
  std::vector<Row> rows;
  for (const nb::handle pair : pairs) {
    const auto [key, value] = nb::cast<std::pair<nb::bytes, nb::bytes>>(pair);
    rows.emplace_back(std::string(key.c_str(), key.size()),
                      std::string(value.c_str(), value.size()));
  }
  with_lower(server, [&](LowerTier& lower) { lower.catalog.restore(volume, rows); });
}

nb::tuple take_changes(RingServer& server, size_t volume) {
  const auto [rows, written_bytes] = with_lower(server, [&](LowerTier& lower) {
    return std::pair(lower.catalog.take_changes(volume), lower.volumes[volume].written_bytes);
  });
  nb::list pairs;
  for (const auto& [key, value] : rows) {
    pairs.append(
        nb::make_tuple(nb::bytes(key.data(), key.size()), nb::bytes(value.data(), value.size())));
  }
  return nb::make_tuple(pairs, written_bytes);
}

nb::tuple next_job(RingServer& server, size_t volume, bool writing, nb::handle arena) {
  const Job job = [&] {
    const ReleasedGil unlocked;
    return server.next_job(volume, writing ? kWriting : kReading);
  }();
  nb::list records;
  auto range = job.ranges.begin();
  for (const Job::Record& record : job.records) {
    nb::list buffers, extents;
    for (const auto end = range + record.arena_ranges; range != end; ++range) {
      buffers.append(arena[nb::slice(range->offset, range->offset + range->bytes)]);
    }
    for (const auto end = range + record.volume_ranges; range != end; ++range) {
      extents.append(nb::make_tuple(range->offset, range->bytes));
    }
    records.append(nb::make_tuple(nb::bytes(&record.key, sizeof record.key), buffers, extents));
  }
  return nb::make_tuple(job.id, records);
}

}  // namespace

void bind_lower(nb::module_& module, nb::class_<RingServer>& server) {
  module.attr("MAX_VOLUMES") = kMaxVolumes;
  module.attr("LOWER_PAGE_BYTES") = kLowerPageBytes;
  server.def("lower_stats", &lower_stats_of)
      .def("restore", &restore)
      .def("end_restore",
           [](RingServer& self, size_t volume) {
             with_lower(self, [&](LowerTier& lower) { lower.catalog.end_restore(volume); });
           })
      .def("take_changes", &take_changes)
      .def("allow_writes",
           [](RingServer& self, size_t volume, uint64_t bytes) {
             with_lower(self, [&](LowerTier& lower) {
               lower.volumes[volume].write_allowance = bytes;
               lower.write_behind.sweep_later();
             });
           })
      .def("fail_volume", &RingServer::fail_volume, WithoutGil())
      .def("next_job", &next_job)
      .def("finish_job", &RingServer::finish_job);
}

}  // namespace ucmd::bindings
