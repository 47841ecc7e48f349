#include "cache/entry_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

namespace ucmd {

EntryTable::EntryTable(int descriptor, uint32_t pages)
    : descriptor_(Descriptor::copy_of(descriptor)),
      mapping_(descriptor, segment_bytes(pages)),
      records_(reinterpret_cast<Entry*>(mapping_.data() + kHeaderBytes)) {
  if (ftruncate(descriptor, mapping_.size()) != 0) throw_errno("ftruncate");
}

EntryId EntryTable::add(const EntryKey& key, std::span<const Extent> extents) {
  if (!ensure_room(1 + divide_up(extents.size() - 1, Entry::kOverflowExtents))) return kNone;
  const EntryId id = take_record(EntryState::kUnlisted);
  records_[id].key = key;
  records_[id].extent = extents.front();
  extents = extents.subspan(1);
  for (EntryId last = id; !extents.empty();) {
    last = records_[last].overflow = take_record(EntryState::kOverflow);
    const auto part = extents.first(std::min(extents.size(), Entry::kOverflowExtents));
    records_[last].more_extents = {};
    std::ranges::copy(part, records_[last].more_extents.begin());
    extents = extents.subspan(part.size());
  }
  return id;
}

void EntryTable::remove(EntryId id) {
  for (; id != kNone; id = records_[id].overflow) {
    records_[id].state.store(EntryState::kFree, std::memory_order_release);
    records_[id].next = std::exchange(first_free_, id);
    --in_use_;
  }
}

// The segment is sized for one entry per page but backed as it fills, since entries are usually
// far larger. Backing it before use turns a full /dev/shm into a declined store, not a SIGBUS.
bool EntryTable::ensure_room(size_t records) {
  constexpr size_t kStepBytes = 256 << 10;
  const size_t needed = kHeaderBytes + (in_use_ + records) * sizeof(Entry);
  if (needed <= allocated_bytes_) return true;
  const size_t target = std::min<size_t>(round_up(needed, kStepBytes), mapping_.size());
  if (fallocate(descriptor_.number(), 0, allocated_bytes_, target - allocated_bytes_) != 0) {
    return false;
  }
  allocated_bytes_ = target;
  return true;
}

EntryId EntryTable::take_record(EntryState state) {
  const EntryId id =
      first_free_ == kNone ? never_used_++ : std::exchange(first_free_, records_[first_free_].next);
  ++in_use_;
  Entry& record = records_[id];
  record.state.store(state, std::memory_order_relaxed);
  record.overflow = record.next = kNone;
  record.pins = 0;
  return id;
}

}  // namespace ucmd
