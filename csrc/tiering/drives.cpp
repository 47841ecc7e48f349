#include "tiering/drives.h"

namespace ucmd {
namespace {

constexpr std::chrono::seconds kHiding{3};
// A write is cut into pieces no shorter than this, on average, since each piece is one request.
constexpr uint64_t kLeastPiecePages = (512 << 10) / kDrivePageBytes;
// For each shard, a write may have this many. With compression each block may, to fill the ends
// that it frees.
constexpr uint64_t kFewPieces = 4;
// The share of a drive that may stay empty for the sake of that.
constexpr uint32_t kWasteShare = 8;

}  // namespace

Drives::Drives(const TierOptions& options, Backends& backends, Namespaces& namespaces)
    : tier(options), catalog(tier, kMaxDrives, namespaces), backends_(backends) {
  tier.on_withdraw = [this](const Block& block, const Entry& entry) {
    if (!suspects_.empty()) acquit(tier.index().find(block.group, block.hash));
    catalog.withdraw(entry);
  };
}

BlockId Drives::find(const Namespace& space, size_t group, const Hash& key) const {
  const BlockId block = tier.index().find(space.first_group + group, key);
  return tier.is_whole(block) && readable(block) ? block : kNone;
}

bool Drives::has_sound_copy(const Namespace& space, size_t group, const Hash& key) const {
  const BlockId block = find(space, group, key);
  return block != kNone && !suspects_.contains(block);
}

// Short writes take the smallest holes that fit them, and long ones wait for large holes. So the
// sizes keep apart, and a drive does not fragment however long they are mixed.
bool Drives::has_room(BackendId drive, uint64_t pages, uint32_t entries, uint64_t count) {
  pages *= count;
  const PageAllocator& allocator = tier.pages(drive);
  if (allocator.free_pages() < pages || !catalog.has_room(entries)) return false;
  const uint64_t pieces = std::max(divide_up(pages, kLeastPiecePages),
                                   kFewPieces * entries * (compressing_ ? count : 1));
  return allocator.free_pages() - pages >= allocator.total_pages() / kWasteShare ||
         allocator.fits(pages, pieces);
}

EntryId Drives::shrink(EntryId id, uint32_t pages) {
  const EntryKey key = tier.entries()[id].key;
  const Stamp stamp = tier.entries()[id].stamp;
  const uint8_t drive = tier.entries()[id].volume;
  compressing_ = true;
  std::vector<Extent> kept;
  tier.entries().for_each_extent(id, [&](Extent extent) {
    if (pages > 0) kept.push_back({extent.first, std::min(extent.count, pages)});
    pages -= std::min(extent.count, pages);
  });
  tier.unpin(id);
  id = tier.create_at(key, stamp, drive,
                      kept);  // It needs no page and no record that was not just freed.
  tier.pin(id, 0);
  return id;
}

void Drives::suspect(BlockId block, Time now) {
  if (!tier.index()[block].resident()) return;
  suspects_.insert(block);
  hidden_until_ = now + kHiding;
}

Time Drives::expire(Time now) {
  if (now >= hidden_until_) hidden_until_ = Time::max();
  return hidden_until_;
}

}  // namespace ucmd
