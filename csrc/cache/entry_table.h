#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "cache/block_index.h"
#include "cache/page_allocator.h"
#include "cache/retention.h"

namespace ucmd {

enum class EntryState : uint8_t {
  kFree = 0,
  kUnlisted = 1,   // Owns pages, but is no hit: not yet committed, or evicted while being read.
  kPublished = 2,  // Its pages hold the bytes of its key.
  kOverflow = 3,   // Continues another record.
  kNote = 4,       // Holds bytes that the next daemon needs. Its extent's count is their length.
  kPinNote = 5,    // The same, for a pinned prefix.
};

// Each attachment has one of these bits, though not to itself if there are many.
using Owners = uint16_t;

struct EntryKey {
  Hash space;
  Hash block;
  Hash parent;  // Zero if unknown.
  uint16_t group;
  uint16_t shard;
  uint32_t bytes;
};

// A record of the table. This is a stored format: see docs/architecture.md.
struct Entry {
  static constexpr size_t kOverflowExtents = sizeof(EntryKey) / sizeof(Extent);

  std::atomic<EntryState> state;
  uint8_t volume;
  Owners owners;     // Everyone who has pinned it since it last had no pin.
  EntryId overflow;  // The next record with extents of this entry.
  Extent extent;
  union {
    EntryKey key;
    std::array<Extent, kOverflowExtents> more_extents;
  };
  // These two mean something only to the running daemon.
  EntryId next;   // The block's next shard, or the next free record.
  uint32_t pins;  // Grants and jobs that have been told its pages.
  Stamp stamp;    // Kept, like the first fields. Version 1 of the table ends before it.

  bool published() const { return state.load(std::memory_order_relaxed) == EntryState::kPublished; }
};
static_assert(sizeof(Entry) == 96);

// Records which key owns which pages, in a segment that only the daemon maps.
//
// An entry's state is written last when it is published and first when it is withdrawn, so the
// published records are true at any instant, even if the daemon is killed.
class EntryTable {
 public:
  EntryTable(int descriptor, uint32_t pages);
  // The size of the segment, with room for an entry on every page.
  static size_t bytes_for(uint32_t pages);
  // It never shrinks. References to records end here.
  void grow(uint32_t pages);

  Entry& operator[](EntryId id) { return records_[id]; }
  const Entry& operator[](EntryId id) const { return records_[id]; }

  // Every id is below this.
  size_t id_limit() const { return *never_used_; }

  // Adds an unlisted entry, or returns kNone if the segment cannot grow.
  EntryId add(const EntryKey& key, const Stamp& stamp, std::span<const Extent> extents);
  // Returns kNone if the notes have used up their room.
  EntryId add_note(std::span<const std::byte> bytes);
  bool has_room_for_note(size_t bytes) const;
  // Whether what room they have left should go to essentials.
  bool notes_are_crowded() const;
  // Pinned prefixes have room of their own, in bytes.
  EntryId add_pin(std::span<const std::byte> bytes);
  size_t room_for_pin() const;
  std::vector<std::byte> note(EntryId id) const;
  void remove(EntryId id);
  // Takes over the table of a dead daemon, and frees each record but those that it returns: the
  // notes, the published entries, and the entries that `alive` may still be copying.
  std::vector<EntryId> recover(Owners alive);

  template <typename Visit>
  void for_each_extent(EntryId id, Visit visit) const {
    visit(records_[id].extent);
    for (id = records_[id].overflow; id != kNone; id = records_[id].overflow) {
      for (const Extent& extent : records_[id].more_extents) {
        if (extent.count > 0) visit(extent);
      }
    }
  }

 private:
  bool ensure_room(size_t records);
  EntryId take_record(EntryState state);
  EntryId add_text(EntryState state, std::span<const std::byte> bytes);
  void append(EntryId first, std::span<const std::byte> bytes);

  Descriptor descriptor_;
  std::unique_ptr<Mapping> mapping_;
  Entry* records_ = nullptr;
  uint32_t* never_used_ = nullptr;  // In the header.
  size_t allocated_bytes_ = 0;
  EntryId first_free_ = kNone;
  size_t in_use_ = 0;
  size_t note_records_ = 0;
  size_t pin_records_ = 0;
};

}  // namespace ucmd
