#include "tiering/locations.h"

#include <bit>

namespace ucmd {
namespace {

constexpr size_t kMaxSharedNamespaces = 1024;

// Appends the ranges that hold an entry's first `bytes`, and returns their number.
uint64_t append_ranges(const Tier& tier, EntryId entry, uint64_t bytes,
                       std::vector<uint64_t>& places) {
  const size_t before = places.size();
  tier.entries().for_each_extent(entry, [&](Extent extent) {
    const uint64_t size = std::min(bytes, uint64_t{extent.count} * tier.page_bytes());
    places.insert(places.end(), {uint64_t{extent.first} * tier.page_bytes(), size});
    bytes -= size;
  });
  return (places.size() - before) / 2;
}

}  // namespace

BackendId Locations::locate(const Namespace& space, size_t group, const Hash& key) const {
  if (space.group_bytes[group] > dram.capacity_bytes() || !may_move(space)) return kNowhere;
  if (const BlockId block = drives ? drives->find(space, group, key) : kNone; block != kNone) {
    return drives->drive_of(block);
  }
  for (unsigned known = stores.find(space.first_group + group, key); known; known &= known - 1) {
    const BackendId store = kFirstStore + std::countr_zero(known);
    if (backends[store].readable) return store;
  }
  return kNowhere;
}

const Namespace* Locations::stored_by(const Namespace& space, size_t group, const Hash& key,
                                      BackendId backend) const {
  if (Backends::is_drive(backend)) {
    return &namespaces.of(drives->tier.key_of(drives->find(space, group, key)));
  }
  const auto& members = space.family->members;
  const auto found = std::ranges::find(members, stores.serial_of(space.first_group + group, key),
                                       &Namespace::serial);
  return found == members.end() ? nullptr : *found;
}

void Locations::remember_shared(Namespace& space) {
  const auto found = std::find(shared.rbegin(), shared.rend(), &space);
  if (found != shared.rend())
    return void(std::rotate(std::prev(found.base()), found.base(), shared.end()));
  shared.push_back(&namespaces.open(space.spec));
  if (shared.size() > kMaxSharedNamespaces) forget_shared(shared[0]->spec.digest);
}

void Locations::forget_shared(const Hash& digest) {
  const auto found =
      std::ranges::find(shared, digest, [](Namespace* space) { return space->spec.digest; });
  if (found == shared.end()) return;
  Namespace& space = **found;
  shared.erase(found);
  namespaces.close(space);
}

void Locations::add_move(RunningJob& running, Job& job, const Move& move) {
  const uint32_t bytes = dram.entries()[move.dram_entry].key.bytes;
  const bool on_drive = move.drive_entry != kNone;
  const bool checked = on_drive && running.kind == JobKind::kRead;
  const uint64_t moved = on_drive ? round_up(bytes, kDrivePageBytes) : bytes;
  const size_t at = job.places.size();
  job.places.insert(job.places.end(),
                    {checked ? drives->catalog.checksum(move.drive_entry) : 0, 0, 0});
  job.places[at + 1] = append_ranges(dram, move.dram_entry, moved, job.places);
  dram.pin(move.dram_entry, backends[running.backend].owner);
  if (move.dram_block != kNone) dram.claim(move.dram_block);
  if (on_drive) {
    job.places[at + 2] = append_ranges(drives->tier, move.drive_entry, moved, job.places);
    drives->tier.pin(move.drive_entry, 0);
    drives->tier.claim(move.drive_block);
  }
  job.entries.push_back(on_drive ? drives->tier.entries()[move.drive_entry].key
                                 : dram.entries()[move.dram_entry].key);
  if (running.kind == JobKind::kWrite) job.stamps.push_back(dram.entries()[move.dram_entry].stamp);
  running.bytes += dram.padded(bytes);
  running.moves.push_back(move);
}

void Locations::end_move(const Move& move) {
  dram.unpin(move.dram_entry);
  if (move.dram_block != kNone) dram.unclaim(move.dram_block);
  if (move.drive_entry == kNone) return;
  drives->tier.unpin(move.drive_entry);
  drives->tier.unclaim(move.drive_block);
}

}  // namespace ucmd
