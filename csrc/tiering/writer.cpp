#include "tiering/writer.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr size_t kBlocksPerStep = 256;
constexpr uint64_t kEvictionPages = (4 << 20) / kDrivePageBytes;
constexpr uint32_t kRefreshSeconds = 60;
constexpr Duration kBrief = 1s;
constexpr uint64_t kBriefShare = 4, kDurableShare = 2;  // Of DRAM.

uint32_t seconds_of(Time time) {
  return std::chrono::floor<std::chrono::seconds>(time.time_since_epoch()).count();
}

}  // namespace

Writer::Writer(Locations& locations) : at_(locations), dram_(locations.dram), queues_(1) {}

void Writer::follow_backends() {
  for (const BackendId store : at_.backends.stores()) {
    while (queues_.size() <= 1u + store - kFirstStore) {
      const BackendId next = kFirstStore + queues_.size() - 1;
      queues_.emplace_back().store = next;
    }
  }
  for (Queue& queue : queues_) {
    if (is_wanted(queue)) continue;
    while (queue.list.first != kNone) pop(queue, queue.list.first);
    queue.sweep_at = kNone;
    queue.backlog.dropped_blocks = 0;
  }
}

bool Writer::is_wanted(const Queue& queue) const {
  return queue.store == kNowhere ? !at_.backends.drives().empty()
                                 : at_.backends[queue.store].present;
}

Writer::Queue& Writer::queue_of(BackendId backend) {
  return queues_.at(Backends::is_drive(backend) ? 0 : 1 + backend - kFirstStore);
}

Writer::Notes& Writer::notes(BlockId block) {
  if (block >= notes_.size()) notes_.resize(block + size_t{1});
  return notes_[block];
}

bool Writer::drives_writable() const {
  for (const BackendId drive : at_.backends.drives()) {
    if (at_.backends[drive].writable() || at_.backends[drive].resting) return true;
  }
  return false;
}

bool Writer::overloaded() const {
  return kept_[kUntilWritten].bytes >= dram_.capacity_bytes() / kDurableShare && drives_writable();
}

Backlog Writer::backlog(BackendId backend) {
  const Queue& queue = queue_of(backend);
  Backlog backlog = queue.backlog;
  backlog.sweeping = queue.sweep_at != kNone;
  backlog.settled_ticket =
      queue.list.first == kNone ? backlog.next_ticket : queue.waiting[queue.list.first].ticket;
  for (const auto& [id, job] : at_.backends.running()) {
    if (job.kind != JobKind::kWrite || &queue_of(job.backend) != &queue) continue;
    backlog.bytes += job.bytes;
    backlog.blocks += job.blocks;
    if (at_.backends[job.backend].accepts_writes) {
      backlog.settled_ticket = std::min(backlog.settled_ticket, job.subject);
    }
  }
  return backlog;
}

// Only a store itself knows what it has, so its worker asks before it writes.
bool Writer::needs_writing(const Queue& queue, BlockId id) const {
  const Namespace* space =
      dram_.is_whole(id) ? at_.namespaces.of_group(dram_.index()[id].group) : nullptr;
  if (space == nullptr || !at_.may_move(*space) || !is_wanted(queue)) return false;
  if (queue.store != kNowhere) return true;
  const Block& block = dram_.index()[id];
  const BlockId copy = at_.drives->tier.index().find(block.group, block.hash);
  return copy == kNone ||
         !(at_.drives->has_sound_copy(*space, block.group - space->first_group, block.hash) ||
           at_.drives->being_written(copy));
}

void Writer::offer(Queue& queue, BlockId block, bool with_ancestors) {
  path_.clear();
  for (BlockId next = block; next != kNone; next = dram_.index()[next].parent) {
    // A sweep goes by id, so it has offered the lower ones to a store already.
    const bool swept = queue.store != kNowhere && next < block;
    if (queue.links.contains(next) || swept || !needs_writing(queue, next)) break;
    path_.push_back(next);
    if (!with_ancestors) break;
  }
  std::for_each(path_.rbegin(), path_.rend(), [&](BlockId each) { push(queue, each); });
}

void Writer::push(Queue& queue, BlockId id) {
  const Block& block = dram_.index()[id];
  Waiting waiting{queue.backlog.next_ticket++, 0, kNone};
  dram_.for_each_entry(
      id, [&](EntryId entry) { waiting.bytes += dram_.padded(dram_.entries()[entry].key.bytes); });
  if (queue.store == kNowhere) {
    const Hash* parent = block.parent == kNone ? nullptr : &dram_.index()[block.parent].hash;
    waiting.drive_block = at_.drives->tier.claim(block.group, block.hash, parent);
  }
  if (id >= queue.waiting.size()) queue.waiting.resize(id + size_t{1});
  queue.waiting[id] = waiting;
  queue.links.append(queue.list, id);
  ++queue.backlog.blocks;
  queue.backlog.bytes += waiting.bytes;
}

void Writer::pop(Queue& queue, BlockId block) {
  const Waiting& waiting = queue.waiting[block];
  queue.links.remove(queue.list, block);
  --queue.backlog.blocks;
  queue.backlog.bytes -= waiting.bytes;
  if (waiting.drive_block != kNone) at_.drives->tier.unclaim(waiting.drive_block);
}

void Writer::stored(std::span<const BlockId> blocks, bool durable, Time now) {
  const bool keeping = drives_writable();
  for (const BlockId block : blocks) {
    offer_to_stores(block, now);
    if (!at_.drives) continue;
    offer(queues_[0], block, true);
    if (keeping && queues_[0].links.contains(block))
      keep(block, durable ? kUntilWritten : kBriefly, now);
  }
}

void Writer::fetched(BlockId block, Time now) {
  notes(block).offered_at = seconds_of(now);
  if (at_.drives) offer(queues_[0], block, true);
}

void Writer::hit(std::span<const BlockId> blocks, Time now) {
  const uint32_t seconds = seconds_of(now);
  for (const BlockId block : queues_.size() > 1 ? blocks : blocks.first(0)) {
    if (seconds - notes(block).offered_at >= kRefreshSeconds) offer_to_stores(block, now);
  }
}

void Writer::offer_to_stores(BlockId block, Time now) {
  if (queues_.size() == 1 || !dram_.is_whole(block)) return;
  notes(block).offered_at = seconds_of(now);
  for (Queue& queue : std::span(queues_).subspan(1)) offer(queue, block, false);
}

void Writer::withdrawn(const Block& withdrawn) {
  const BlockId block = &withdrawn - &dram_.index()[0];
  for (Queue& queue : queues_) {
    if (!queue.links.contains(block)) continue;
    pop(queue, block);
    ++queue.backlog.dropped_blocks;
  }
  // Its claim cannot end in the middle of an eviction, so it is left to lapse.
  if (kept_links_.contains(block) && notes_[block].keeping == kUntilWritten) {
    kept_links_.remove(kept_[kUntilWritten].list, block);
    kept_[kUntilWritten].bytes -= std::exchange(notes_[block].kept_bytes, 0);
    notes_[block].keeping = kBriefly;
    kept_links_.append(kept_[kBriefly].list, block);
  }
}

void Writer::keep(BlockId block, Keeping keeping, Time now) {
  if (keeping == kBriefly && (kept_links_.contains(block) ||
                              kept_[kBriefly].bytes >= dram_.capacity_bytes() / kBriefShare)) {
    return;
  }
  dram_.claim(block);
  let_go(block);
  Notes& kept = notes(block);
  kept = {kept.offered_at, keeping, queues_[0].waiting[block].bytes, now + kBrief};
  kept_[keeping].bytes += kept.kept_bytes;
  kept_links_.append(kept_[keeping].list, block);
}

void Writer::let_go(BlockId block) {
  if (!kept_links_.contains(block)) return;
  Kept& kept = kept_[notes_[block].keeping];
  kept_links_.remove(kept.list, block);
  kept.bytes -= notes_[block].kept_bytes;
  dram_.unclaim(block);
}

bool Writer::give_way() {
  const BlockId last = kept_[kBriefly].list.last;
  if (last != kNone) let_go(last);
  return last != kNone;
}

Time Writer::advance(Time now) {
  Time next = Time::max();
  for (const Keeping keeping : {kBriefly, kUntilWritten}) {
    const List& list = kept_[keeping].list;
    const bool in_vain = list.first != kNone && !drives_writable();
    for (size_t step = 0; list.first != kNone; ++step) {
      const Time due = in_vain               ? now
                       : keeping == kBriefly ? notes_[list.first].kept_until
                                             : Time::max();
      if (due > now || step == 4 * kBlocksPerStep) {
        next = std::min(next, due);
        break;
      }
      let_go(list.first);
    }
  }
  for (Queue& queue : queues_) {
    for (size_t step = 0; queue.sweep_at != kNone && step < kBlocksPerStep; ++step) {
      if (queue.sweep_at < dram_.index().id_limit()) {
        offer(queue, queue.sweep_at++, true);
      } else {
        queue.sweep_at = kNone;
      }
      next = now;
    }
    if (queue.store != kNowhere)
      next = std::min(next, queue.touches.advance(at_, queue.store, now));
    if (queue.list.first == kNone) continue;
    if (queue.store == kNowhere ? launch_to_drives(now) : launch_to_store(queue, now)) next = now;
  }
  return next;
}

// Both return whether the queue has moved.
bool Writer::launch_to_store(Queue& queue, Time now) {
  if (!at_.backends.can_launch(queue.store, JobKind::kWrite)) return false;
  RunningJob running{JobKind::kWrite, queue.store, queue.waiting[queue.list.first].ticket};
  Job job{.leading = true};
  for (size_t step = 0;
       step < kBlocksPerStep && queue.list.first != kNone && !at_.backends.is_full(running);
       ++step) {
    const BlockId id = queue.list.first;
    pop(queue, id);
    if (!needs_writing(queue, id)) continue;
    const Block& block = dram_.index()[id];
    Namespace& space = *at_.namespaces.find(dram_.key_of(id).space);
    at_.remember_shared(space);
    job.introduce(space);
    job.leading &= space.spec.groups[block.group - space.first_group].window == 0;
    for_each_shard(space, block.group - space.first_group, block.hash, parent_of(dram_.index(), id),
                   [&](const EntryKey& key) {
                     at_.add_move(running, job, {dram_.entry_of(id, key.space, key.shard)});
                     job.entries.back() = key;  // Its parent may have been learnt since.
                   });
    ++running.blocks;
  }
  at_.backends.launch(std::move(running), std::move(job), now);
  return true;
}

uint64_t Writer::drive_pages(BlockId block) const {
  uint64_t pages = 0;
  dram_.for_each_entry(block, [&](EntryId entry) {
    pages += divide_up(dram_.entries()[entry].key.bytes, kDrivePageBytes);
  });
  return pages;
}

// For `count` blocks like this one. Drives take turns, so that a long prefix is read back from all
// of them at once.
BackendId Writer::drive_with_room(BlockId block, uint64_t count, bool idle) {
  const auto drives = at_.backends.drives();
  for (size_t turn = 0; turn < drives.size(); ++turn) {
    const BackendId drive = drives[(next_drive_ + turn) % drives.size()];
    if ((idle ? at_.backends.can_launch(drive, JobKind::kWrite) : at_.backends[drive].writable()) &&
        at_.drives->has_room(drive, drive_pages(block), dram_.index()[block].shards, count)) {
      return drive;
    }
  }
  return kNowhere;
}

bool Writer::launch_to_drives(Time now) {
  Queue& queue = queues_[0];
  Tier& tier = at_.drives->tier;
  const BlockId first = queue.list.first;
  const uint64_t least = drive_pages(first);
  bool idle = false, could_fit = false, writing = false;
  for (const BackendId drive : at_.backends.drives()) {
    if (!at_.backends[drive].writable()) continue;
    idle |= at_.backends.can_launch(drive, JobKind::kWrite);
    writing |= at_.backends[drive].running[static_cast<size_t>(JobKind::kWrite)] > 0;
    could_fit |= tier.pages(drive).total_pages() >= least;
  }
  if (!idle) return false;
  // Evicting for a whole job first lets the freed pages merge, so the writes are long.
  const uint64_t most = std::min(
      kEvictionPages, tier.capacity_bytes() / kDrivePageBytes / at_.backends.drives().size() / 64);
  const uint64_t wanted = std::clamp<uint64_t>(most / least, 1, queue.backlog.blocks);
  bool exhausted = !could_fit;
  for (size_t step = 0; !exhausted && drive_with_room(first, wanted, false) == kNowhere; ++step) {
    if (step == 2 * kBlocksPerStep) return true;
    const BlockId victim = tier.policy().victim();
    exhausted = victim == kNone;
    if (!exhausted) tier.evict(victim);
  }
  const BackendId drive = drive_with_room(first, exhausted ? 1 : wanted, true);
  if (drive == kNowhere) {
    if (could_fit && writing) return false;
    pop(queue, first);  // Its own ancestors, or held blocks, fill the drives.
    let_go(first);
    ++queue.backlog.dropped_blocks;
    return true;
  }

  next_drive_ = std::ranges::find(at_.backends.drives(), drive) - at_.backends.drives().begin() + 1;
  tier.pages(drive).begin_run(wanted * least);
  RunningJob running{JobKind::kWrite, drive, queue.waiting[first].ticket};
  Job job;
  uint64_t& allowance = at_.backends[drive].write_allowance;
  for (size_t step = 0;
       step < kBlocksPerStep && queue.list.first != kNone && !at_.backends.is_full(running);
       ++step) {
    const BlockId block = queue.list.first;
    const uint64_t pages = drive_pages(block);
    if (pages * kDrivePageBytes > allowance) allowance = 0;
    if (allowance == 0 || !at_.drives->has_room(drive, pages, dram_.index()[block].shards)) break;
    const size_t before = running.blocks;
    add_to_drive(running, job, block);
    if (running.blocks > before) allowance -= pages * kDrivePageBytes;
  }
  at_.backends.launch(std::move(running), std::move(job), now);
  return true;
}

void Writer::add_to_drive(RunningJob& running, Job& job, BlockId block) {
  Queue& queue = queues_[0];
  const BlockId parent = dram_.index()[block].parent;
  if (parent != kNone && queue.sweep_at != kNone) offer(queue, parent, true);
  if (parent != kNone && queue.links.contains(parent)) {  // Its drive failed, so it goes again.
    pop(queue, block);
    return push(queue, block);
  }
  // A block whose parent the drives could not take would never be reached there.
  const bool reachable = parent == kNone || !needs_writing(queue, parent);
  const size_t before = running.moves.size();
  if (needs_writing(queue, block)) {
    const BlockId copy = queue.waiting[block].drive_block;
    at_.drives->tier.evict(copy);  // It may have some shards, or be where it cannot be read.
    dram_.for_each_entry(block, [&](EntryId entry) {
      EntryKey key = dram_.entries()[entry].key;
      if (parent != kNone) key.parent = dram_.index()[parent].hash;
      const Stamp& stamp = dram_.entries()[entry].stamp;
      const EntryId target =
          reachable ? at_.drives->tier.create(key, stamp, running.backend) : kNone;
      if (target != kNone) at_.add_move(running, job, {entry, kNone, target, copy});
    });
    if (running.moves.size() > before) at_.drives->begin_write(copy, running.backend);
    ++(running.moves.size() > before ? running.blocks : queue.backlog.dropped_blocks);
  }
  pop(queue, block);
  if (running.moves.size() == before) let_go(block);
}

void Writer::land(const RunningJob& job, const Outcome& outcome, Time now) {
  Backend& backend = at_.backends[job.backend];
  Queue& queue = queue_of(job.backend);
  for (size_t i = 0; i < job.moves.size(); ++i) {
    Move move = job.moves[i];
    const int64_t result = outcome.results[i];
    const EntryKey key = dram_.entries()[move.dram_entry].key;
    const Namespace* space = move.purged ? nullptr : at_.namespaces.find(key.space);
    const BlockId block =
        space ? dram_.index().find(space->first_group + key.group, key.block) : kNone;
    backend.counts.written_entries += result > 0;
    backend.counts.written_bytes += std::max<int64_t>(result, 0);
    if (move.drive_entry != kNone) {
      at_.drives->end_write(move.drive_block, job.backend);
      // The namespace may have been forgotten and opened again, under other ids.
      const GroupId group = at_.drives->tier.index()[move.drive_block].group;
      if (result > 0 && space && space->first_group + key.group == group) {
        publish_on_drive(move, result, outcome.checksums[i]);
      }
    }
    at_.end_move(move);
    if (block == kNone) continue;
    if (result < 0) {
      offer(queue, block, false);
    } else if (queue.store != kNowhere) {
      queue.touches.written(dram_.index(), block, now);
    }
    if (queue.store == kNowhere && !queue.links.contains(block)) let_go(block);
  }
}

void Writer::publish_on_drive(Move& move, int64_t bytes, uint64_t checksum) {
  Drives& drives = *at_.drives;
  const Entry& entry = drives.tier.entries()[move.drive_entry];
  const uint32_t pages = drives.tier.pages_for(bytes),
                 room = drives.tier.pages_for(entry.key.bytes);
  if (pages < room) {  // It was compressed.
    uint64_t& allowance = at_.backends[entry.volume].write_allowance;
    if (allowance > 0) allowance += uint64_t{room - pages} * kDrivePageBytes;
    move.drive_entry = drives.shrink(move.drive_entry, pages);
  }
  drives.catalog.publish(move.drive_block, move.drive_entry, checksum);
}

}  // namespace ucmd
