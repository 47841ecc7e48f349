#include "policy/arc.h"

#include <algorithm>

namespace ucmd {
namespace {

// There are two ghosts to a block at most, but those that leave keep their serial numbers a while.
constexpr uint64_t kSlotsPerBlock = 32;
constexpr size_t kMaxTrimmedGhosts = 1 << 17;  // For one request. A purge may leave millions.
constexpr uint32_t kSerialMask = UINT32_MAX >> 1;

}  // namespace

// A slot of the table takes 8 bytes, and the size that goes with it 4.
Arc::Arc(const BlockIndex& index, const PolicyLimits& limits)
    : index_(index),
      capacity_bytes_(limits.capacity_bytes),
      queues_(index, 2),
      ghosts_(limits.history_bytes / 3 * 2) {}

void Arc::resized(const PolicyLimits& limits) {
  once_target_bytes_ *= limits.capacity_bytes / capacity_bytes_;
  capacity_bytes_ = limits.capacity_bytes;
  ghosts_.set_cap(limits.history_bytes / 3 * 2);
}

uint64_t Arc::history_bytes() const {
  const size_t sizes = sides_[kOnce].ghost_sizes.size() + sides_[kAgain].ghost_sizes.size();
  return ghosts_.bytes() + sizes * sizeof(float);
}

void Arc::requested(const Stretch& stretch) {
  const double bytes = stretch.block_bytes;
  ghosts_.reserve(kSlotsPerBlock * capacity_bytes_ / bytes);
  for (Side& side : sides_) side.awaited_bytes = 0;
  trim_ghosts();
  for (size_t i = stretch.keys.size(); i-- > 0;) {
    const BlockId block = stretch.blocks[i];
    if (block != kNone && index_[block].resident()) {
      sides_[queues_.queue_of(block)].resident_bytes -= sizes_[block];
      sides_[kAgain].resident_bytes += sizes_[block];
      queues_.place(block, kAgain, clock_++);
      continue;
    }
    const uint64_t name = Ghosts::name_of(stretch.group, stretch.keys[i]);
    const std::optional<SideId> ghost = take_ghost(name);
    if (ghost) {
      const double own = sides_[*ghost].evicted_bytes() + bytes;
      const double step = bytes * std::max(sides_[1 - *ghost].evicted_bytes() / own, 1.0);
      once_target_bytes_ =
          std::clamp(once_target_bytes_ + (*ghost == kOnce ? step : -step), 0.0, capacity_bytes_);
    }
    const SideId side = ghost ? kAgain : kOnce;
    add_ghost(name, side, bytes);
    sides_[side].awaited_bytes += bytes;
  }
}

void Arc::offered(const Stretch& stretch, const StoreHints&) {
  ghosts_.reserve(kSlotsPerBlock * capacity_bytes_ / stretch.block_bytes);
  trim_ghosts();
}

// Blocks that were requested once get their side's target, or what it has now if that is more.
size_t Arc::admits(const Stretch& stretch, uint64_t free_bytes, uint64_t owed_bytes) {
  double room =
      std::max(sides_[kOnce].resident_bytes + free_bytes, once_target_bytes_) + owed_bytes;
  for (size_t i = 0; i < stretch.keys.size(); ++i) {
    const std::optional<uint32_t> ghost =
        ghosts_.find(Ghosts::name_of(stretch.group, stretch.keys[i]));
    if (ghost && (*ghost & 1) == kOnce && (room -= stretch.block_bytes) < 0) return i;
  }
  return stretch.keys.size();
}

void Arc::added(BlockId block, uint64_t bytes) {
  if (block >= sizes_.size()) sizes_.resize(index_.id_limit());
  const SideId side = take_ghost(Ghosts::name_of(index_[block])).value_or(kOnce);
  sizes_[block] = 0;
  queues_.place(block, side, clock_++);
  grew(block, bytes);
}

void Arc::grew(BlockId block, uint64_t bytes) {
  Side& side = sides_[queues_.queue_of(block)];
  side.awaited_bytes = std::max(side.awaited_bytes - bytes, 0.0);
  side.resident_bytes -= sizes_[block];
  sizes_[block] += bytes;
  side.resident_bytes += sizes_[block];
}

void Arc::removed(BlockId block) {
  const auto side = static_cast<SideId>(queues_.queue_of(block));
  queues_.remove(block);
  sides_[side].resident_bytes -= sizes_[block];
  add_ghost(Ghosts::name_of(index_[block]), side, sizes_[block]);
}

Arc::SideId Arc::side_to_shrink() const {
  return sides_[kOnce].bytes() > once_target_bytes_ ? kOnce : kAgain;
}

BlockId Arc::victim() {
  const SideId side = side_to_shrink();
  const BlockId block = queues_.lowest(side);
  return block != kNone ? block : queues_.lowest(1 - side);
}

void Arc::add_ghost(uint64_t name, SideId id, float bytes) {
  Side& side = sides_[id];
  ghosts_.add(name, (side.first_serial + side.ghost_sizes.size()) << 1 | id);
  side.ghost_sizes.push_back(bytes);
  side.ghost_bytes += bytes;
  if (side.ghost_sizes.size() > ghosts_.slots() / 2) side.forget_oldest();
}

std::optional<Arc::SideId> Arc::take_ghost(uint64_t name) {
  const std::optional<uint32_t> ghost = ghosts_.take(name);
  if (!ghost) return std::nullopt;
  const auto id = static_cast<SideId>(*ghost & 1);
  Side& side = sides_[id];
  const uint32_t offset = ((*ghost >> 1) - side.first_serial) & kSerialMask;
  if (offset >= side.ghost_sizes.size()) return std::nullopt;
  side.ghost_bytes -= std::exchange(side.ghost_sizes[offset], 0);
  return id;
}

void Arc::trim_ghosts() {
  auto& [once, again] = sides_;
  auto trim = [](Side& side, double room) {
    for (size_t left = kMaxTrimmedGhosts; left > 0 && !side.ghost_sizes.empty(); --left) {
      if (side.evicted_bytes() <= std::max(room, 0.0)) return;
      side.forget_oldest();
    }
  };
  trim(once, capacity_bytes_ - once.resident_bytes);
  trim(again,
       2 * capacity_bytes_ - once.resident_bytes - once.evicted_bytes() - again.resident_bytes);
}

void Arc::Side::forget_oldest() {
  ghost_bytes -= ghost_sizes.front();
  ghost_sizes.pop_front();
  ++first_serial;
}

}  // namespace ucmd
