#include "cache/entry_table.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace ucmd {
namespace {

constexpr size_t kHeaderBytes = 4096;  // The arena's creator writes its start.
constexpr size_t kNeverUsedOffset = 64;
constexpr size_t kMaxNoteRecords = 1 << 15;
constexpr size_t kMaxPinRecords = 1 << 15;

size_t records_for(size_t overflow_bytes) {
  return 1 + divide_up(overflow_bytes, sizeof(EntryKey));
}

}  // namespace

size_t EntryTable::bytes_for(uint32_t pages) {
  return kHeaderBytes + (pages + kMaxNoteRecords + kMaxPinRecords) * sizeof(Entry);
}

EntryTable::EntryTable(int descriptor, uint32_t pages)
    : descriptor_(Descriptor::copy_of(descriptor)) {
  grow(pages);
}

void EntryTable::grow(uint32_t pages) {
  struct stat status;
  if (fstat(descriptor_.number(), &status) != 0) throw_errno("fstat");
  const size_t bytes = std::max<size_t>(bytes_for(pages), status.st_size);
  if (mapping_ && bytes <= mapping_->size()) return;
  auto larger = std::make_unique<Mapping>(descriptor_.number(), bytes);
  if (ftruncate(descriptor_.number(), bytes) != 0) throw_errno("ftruncate");
  mapping_ = std::move(larger);
  records_ = reinterpret_cast<Entry*>(mapping_->data() + kHeaderBytes);
  never_used_ = reinterpret_cast<uint32_t*>(mapping_->data() + kNeverUsedOffset);
}

EntryId EntryTable::add(const EntryKey& key, const Stamp& stamp, std::span<const Extent> extents) {
  const auto further = std::as_bytes(extents.subspan(1));
  if (!ensure_room(records_for(further.size()))) return kNone;
  const EntryId id = take_record(EntryState::kUnlisted);
  records_[id].key = key;
  records_[id].stamp = stamp;
  records_[id].extent = extents.front();
  append(id, further);
  // A crash must not find an owner on a record that is not whole.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return id;
}

EntryId EntryTable::add_note(std::span<const std::byte> bytes) {
  return has_room_for_note(bytes.size()) ? add_text(EntryState::kNote, bytes) : kNone;
}

EntryId EntryTable::add_pin(std::span<const std::byte> bytes) {
  return bytes.size() <= room_for_pin() ? add_text(EntryState::kPinNote, bytes) : kNone;
}

EntryId EntryTable::add_text(EntryState state, std::span<const std::byte> bytes) {
  const size_t records = records_for(bytes.size());
  if (!ensure_room(records)) return kNone;
  (state == EntryState::kNote ? note_records_ : pin_records_) += records;
  const EntryId id = take_record(EntryState::kUnlisted);
  records_[id].extent = {0, static_cast<uint32_t>(bytes.size())};
  append(id, bytes);
  records_[id].state.store(state, std::memory_order_release);
  return id;
}

size_t EntryTable::room_for_pin() const {
  return (kMaxPinRecords - std::min(pin_records_ + 1, kMaxPinRecords)) * sizeof(EntryKey);
}

bool EntryTable::has_room_for_note(size_t bytes) const {
  return note_records_ + records_for(bytes) <= kMaxNoteRecords;
}

bool EntryTable::notes_are_crowded() const { return note_records_ > kMaxNoteRecords / 4; }

void EntryTable::append(EntryId last, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    last = records_[last].overflow = take_record(EntryState::kOverflow);
    const size_t size = std::min(bytes.size(), sizeof(EntryKey));
    records_[last].more_extents = {};
    std::memcpy(records_[last].more_extents.data(), bytes.data(), size);
    bytes = bytes.subspan(size);
  }
}

std::vector<std::byte> EntryTable::note(EntryId id) const {
  std::vector<std::byte> bytes;
  for (EntryId part = records_[id].overflow; part != kNone; part = records_[part].overflow) {
    std::ranges::copy(bytes_of(records_[part].more_extents), std::back_inserter(bytes));
  }
  bytes.resize(std::min<size_t>(bytes.size(), records_[id].extent.count));
  return bytes;
}

void EntryTable::remove(EntryId id) {
  const EntryState state = records_[id].state.load(std::memory_order_relaxed);
  for (; id != kNone; id = records_[id].overflow) {
    records_[id].state.store(EntryState::kFree, std::memory_order_release);
    records_[id].next = std::exchange(first_free_, id);
    --in_use_;
    note_records_ -= state == EntryState::kNote;
    pin_records_ -= state == EntryState::kPinNote;
  }
}

std::vector<EntryId> EntryTable::recover(Owners alive) {
  const std::runtime_error damaged("its entry table is damaged");
  if (kHeaderBytes + size_t{*never_used_} * sizeof(Entry) > mapping_->size()) throw damaged;
  std::vector<EntryId> kept;
  std::vector<bool> used(*never_used_);
  for (EntryId id = 0; id < *never_used_; ++id) {
    Entry& record = records_[id];
    const EntryState state = record.state;
    if (state > EntryState::kPinNote) throw damaged;
    record.owners &= alive;
    const bool in_use = state == EntryState::kUnlisted && record.owners != 0;
    if (!in_use && state != EntryState::kPublished && state < EntryState::kNote) continue;
    record.next = kNone;
    record.pins = 0;
    kept.push_back(id);
    for (EntryId part = id; part != kNone; part = records_[part].overflow) {
      if (part >= *never_used_ || used[part]) throw damaged;
      if (part != id && records_[part].state != EntryState::kOverflow) throw damaged;
      used[part] = true;
      ++in_use_;
      note_records_ += state == EntryState::kNote;
      pin_records_ += state == EntryState::kPinNote;
    }
  }
  for (EntryId id = *never_used_; id-- > 0;) {
    if (used[id]) continue;
    records_[id].state = EntryState::kFree;
    records_[id].next = std::exchange(first_free_, id);
  }
  return kept;
}

// The segment is sized for one entry per page but backed as it fills, since entries are usually
// far larger. Backing it before use turns a full /dev/shm into a declined store, not a SIGBUS.
bool EntryTable::ensure_room(size_t records) {
  constexpr size_t kStepBytes = 256 << 10;
  const size_t needed = kHeaderBytes + (in_use_ + records) * sizeof(Entry);
  if (needed <= allocated_bytes_) return true;
  if (needed > mapping_->size()) return false;
  const size_t target = std::min<size_t>(round_up(needed, kStepBytes), mapping_->size());
  if (fallocate(descriptor_.number(), 0, allocated_bytes_, target - allocated_bytes_) != 0) {
    return false;
  }
  allocated_bytes_ = target;
  return true;
}

EntryId EntryTable::take_record(EntryState state) {
  const EntryId id = first_free_ == kNone ? (*never_used_)++
                                          : std::exchange(first_free_, records_[first_free_].next);
  ++in_use_;
  Entry& record = records_[id];
  record.overflow = record.next = kNone;
  record.pins = record.owners = record.volume = 0;
  record.state.store(state, std::memory_order_release);
  return id;
}

}  // namespace ucmd
