#include "lower/promoter.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kPrefetchShare = 4;  // Of DRAM.
constexpr size_t kWishesPerStep = 1024;

}  // namespace

Promoter::Promoter(Tier& dram, Volumes& volumes, Namespaces& namespaces, Duration lifetime)
    : dram_(dram),
      volumes_(volumes),
      lower_(volumes.tier()),
      namespaces_(namespaces),
      lifetime_(lifetime),
      wishes_(volumes.size()) {}

void Promoter::want(BlockId block, Urgency urgency, Time now) {
  if (block >= marks_.size()) marks_.resize(lower_.index().id_limit());
  if (marks_[block] & 1 << urgency) return;
  bool being_read = false;
  lower_.for_each_entry(block, [&](EntryId entry) { being_read |= lower_.entries()[entry].lent; });
  if (being_read) return;
  marks_[block] |= 1 << urgency;
  lower_.claim(block);
  wishes_[volumes_.volume_of(block)][urgency].push_back({block, now + lifetime_});
}

void Promoter::acquired(std::span<const BlockId> blocks) {
  for (const BlockId block : fresh_.empty() ? blocks.first(0) : blocks) {
    const auto found = fresh_.find(block);
    if (found != fresh_.end() && --found->second.shards == 0) end_freshness(found);
  }
}

Promoter::FreshBlocks::iterator Promoter::end_freshness(FreshBlocks::iterator block) {
  unloaded_bytes_ -= block->second.bytes;
  dram_.unclaim(block->first);
  return fresh_.erase(block);
}

Time Promoter::advance(Time now) {
  if (now >= next_expiry_) {
    for (auto block = fresh_.begin(); block != fresh_.end();) {
      block = block->second.deadline <= now ? end_freshness(block) : std::next(block);
    }
    next_expiry_ = fresh_.empty() ? Time::max() : now + lifetime_ / 4;
  }
  if (now < retry_at_) return retry_at_;
  Time next = next_expiry_;
  for (size_t volume = 0; volume < wishes_.size(); ++volume) {
    const auto& [demands, prefetches] = wishes_[volume];
    const size_t before = demands.size() + prefetches.size();
    // A hung volume's wishes are dropped, so that its blocks can be read from another.
    if (before == 0 || (volumes_.readable(volume) && !volumes_.can_launch(volume, kReading))) {
      continue;
    }
    Flight flight{kReading, static_cast<uint8_t>(volume)};
    fill(flight, kDemand, now);
    fill(flight, kPrefetch, now);
    unloaded_bytes_ += flight.bytes;
    volumes_.launch(std::move(flight), now);
    if (demands.size() + prefetches.size() < before) next = now;
    if (!prefetches.empty()) next = std::min(next, prefetches.front().deadline);
  }
  return now < retry_at_ ? retry_at_ : next;
}

void Promoter::fill(Flight& flight, Urgency urgency, Time now) {
  std::deque<Wish>& wishes = wishes_[flight.volume][urgency];
  for (size_t step = 0; step < kWishesPerStep && !wishes.empty() && now >= retry_at_; ++step) {
    const auto [block, deadline] = wishes.front();
    if (marks_[block] & 1 << urgency && now < deadline) {
      const uint64_t bytes = unloaded_bytes_ - volumes_.overdue_bytes(kReading) + flight.bytes;
      const bool over_share = bytes >= dram_.capacity_bytes() / kPrefetchShare;
      if (flight.full() || (urgency == kPrefetch && over_share)) return;
      if (!add_block(flight, block)) {
        retry_at_ = now + 1ms;
        if (urgency == kDemand) return;
      }
    }
    marks_[block] &= ~(1 << urgency);
    wishes.pop_front();
    lower_.unclaim(block);
  }
}

// Returns false if DRAM has no room for it now.
bool Promoter::add_block(Flight& flight, BlockId block) {
  const Block source = lower_.index()[block];
  if (!source.resident() || !volumes_.has(block, source.shards)) return true;
  if (volumes_.volume_of(block) != flight.volume) return true;  // It was stored again meanwhile.
  const BlockId target = dram_.claim(source.group, lower_.entries()[source.first_entry].key);
  auto pages_missing = [&] {
    uint64_t pages = 0;
    lower_.for_each_entry(block, [&](EntryId entry) {
      const EntryKey& key = lower_.entries()[entry].key;
      if (dram_.entry_of(target, key.shard) == kNone) pages += dram_.pages_for(key.bytes);
    });
    return pages;
  };
  // Making room may spill the shards that DRAM does have, hence the second time.
  bool placed = dram_.make_room(pages_missing()) && dram_.make_room(pages_missing());
  lower_.for_each_entry(block, [&](EntryId entry) {
    const EntryKey& key = lower_.entries()[entry].key;
    if (!placed || dram_.entry_of(target, key.shard) != kNone) return;
    const EntryId copy = dram_.create(key);
    if (copy == kNone) return;
    volumes_.add(flight, {target, block, copy, entry});
    marks_[block] = 0;
  });
  dram_.unclaim(target);
  return placed;
}

void Promoter::land(const Flight& flight, const Checksums& checksums, Time now) {
  unloaded_bytes_ -= flight.bytes;
  VolumeStats& stats = volumes_[flight.volume];
  for (size_t i = 0; i < flight.moves.size(); ++i) {
    const Move& move = flight.moves[i];
    const Entry& source = lower_.entries()[move.lower_entry];
    const bool wanted = source.published() && !namespaces_.purging.contains(source.key.space);
    lower_.entries().for_each_extent(move.lower_entry, [&](Extent extent) {
      if (checksums[i]) stats.read_bytes += uint64_t{extent.count} * kLowerPageBytes;
    });
    if (wanted && checksums[i] != volumes_.checksum(move.lower_entry)) {
      ++stats.damaged_entries;
      namespaces_.on_damaged(source.key);
      lower_.evict(move.lower_block);
    } else if (wanted && dram_.publish(move.dram_block, move.dram_entry)) {
      namespaces_.entry_added(source.key, &Namespace::dram);
      lower_.count_load();
      const auto [fresh, is_new] = fresh_.try_emplace(move.dram_block);
      if (is_new) dram_.claim(move.dram_block);
      ++fresh->second.shards;
      fresh->second.bytes += dram_.padded(source.key.bytes);
      fresh->second.deadline = now + lifetime_;
      unloaded_bytes_ += dram_.padded(source.key.bytes);
      next_expiry_ = std::min(next_expiry_, now + lifetime_);
    }
    volumes_.end(move);
  }
}

}  // namespace ucmd
