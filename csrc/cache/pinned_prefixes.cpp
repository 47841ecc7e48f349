#include "cache/pinned_prefixes.h"

#include "cache/matcher.h"

namespace ucmd {

uint64_t PinnedPrefixes::block_bytes(const Namespace& space, size_t group) const {
  uint64_t bytes = 0;
  for (const uint32_t shard : space.spec.groups[group].shard_bytes) bytes += dram_.padded(shard);
  return bytes;
}

size_t PinnedPrefixes::affordable(const Namespace& space, std::span<const Hash> keys) const {
  const size_t room = dram_.entries().room_for_pin();
  size_t count = std::min(keys.size(), (room - std::min(room, sizeof(Header))) / sizeof(Hash));
  uint64_t bytes = bytes_;
  for (size_t at = 0; at < count; ++at) {
    for (size_t group = 0; group < space.spec.groups.size(); ++group) {
      if (at < window_start(space.spec.groups[group], keys.size())) continue;
      if (covers(dram_.index().find(space.first_group + group, keys[at]))) continue;
      bytes += block_bytes(space, group);
    }
    if (bytes > limit_bytes()) count = at;
  }
  // A shorter prefix would need other windows, which were most likely never stored.
  return space.spec.windowed() && count < keys.size() ? 0 : count;
}

size_t PinnedPrefixes::add(const Header& header, std::span<const Hash> keys) {
  unpin(header.id);
  const Namespace& known = *namespaces_.find(header.space);
  keys = keys.first(affordable(known, keys));
  if (keys.empty()) return 0;
  std::vector<std::byte> text(bytes_of(header).begin(), bytes_of(header).end());
  std::ranges::copy(std::as_bytes(keys), std::back_inserter(text));
  const EntryId note = dram_.entries().add_pin(text);
  if (note == kNone) return 0;

  Namespace& space = namespaces_.open(known.spec);
  Pinned& pinned = pins_[header.id] = {header, &space, keys.size(), note};
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    const GroupSpec& spec = space.spec.groups[group];
    const uint64_t bytes = block_bytes(space, group);
    for (size_t at = window_start(spec, keys.size()); at < keys.size(); ++at) {
      const Hash* parent = spec.window == 0 && at > 0 ? &keys[at - 1] : nullptr;
      const BlockId block = dram_.claim(space.first_group + group, keys[at], parent);
      pinned.claims.push_back(block);
      pinned.bytes += bytes;
      if (charges_.try_emplace(block, Charge{0, bytes}).first->second.pins++ == 0) bytes_ += bytes;
    }
  }
  by_end_.emplace(header.until, header.id);
  next_look_ = Time::min();
  return keys.size();
}

bool PinnedPrefixes::unpin(uint64_t id) {
  auto found = pins_.extract(id);
  if (found) release(found.mapped());
  return !found.empty();
}

void PinnedPrefixes::release(Pinned& pinned) {
  dram_.entries().remove(pinned.note);
  by_end_.erase({pinned.header.until, pinned.header.id});
  for (const BlockId block : pinned.claims) {
    if (const auto charge = charges_.find(block); --charge->second.pins == 0) {
      bytes_ -= charge->second.bytes;
      charges_.erase(charge);
    }
    dram_.unclaim(block);
  }
  namespaces_.close(*pinned.space);
}

void PinnedPrefixes::end_purged() {
  std::erase_if(pins_, [&](auto& each) {
    const Header& header = each.second.header;
    const bool ends =
        namespaces_.is_purging(header.space) || namespaces_.retention.purges(header.salt);
    if (ends) release(const_cast<Pinned&>(each.second));
    return ends;
  });
}

void PinnedPrefixes::set_share(double share) {
  share_ = share;
  while (bytes_ > limit_bytes()) unpin(by_end_.begin()->second);
}

void PinnedPrefixes::adopt(EntryId note) {
  const std::vector<std::byte> text = dram_.entries().note(note);
  dram_.entries().remove(note);
  std::span<const std::byte> rest = text;
  const auto header = take<Header>(rest);
  if (namespaces_.find(header.space)) add(header, array_of<Hash>(rest));
}

// The wall clock may be set, so it is read at least once a second.
Time PinnedPrefixes::expire(Time now) {
  if (now < next_look_) return next_look_;
  if (by_end_.empty()) return next_look_ = Time::max();
  const auto [until, id] = *by_end_.begin();
  const uint64_t left = until - std::min(until, wall_milliseconds());
  if (left == 0) unpin(id);
  return next_look_ = now + std::chrono::milliseconds(std::min<uint64_t>(left, 1000));
}

std::vector<PinnedPrefixes::Summary> PinnedPrefixes::list() const {
  std::vector<Summary> all;
  for (const auto& [until, id] : by_end_) {
    const Pinned& pinned = pins_.at(id);
    all.push_back({id, pinned.header.space, pinned.blocks, pinned.bytes, until});
  }
  return all;
}

}  // namespace ucmd
