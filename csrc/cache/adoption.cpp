#include "cache/adoption.h"

namespace ucmd {

void Adoption::adopt(Owners alive) {
  EntryTable& table = dram_.entries();
  std::vector<EntryId> entries, prefixes;
  std::vector<Namespace*> spaces;
  for (const EntryId id : table.recover(alive)) {
    if (table[id].state == EntryState::kNote) {
      spaces.push_back(&namespaces_.open(NamespaceSpec::unpack(table.note(id)), id));
    } else {
      (table[id].state == EntryState::kPinNote ? prefixes : entries).push_back(id);
    }
  }
  take_pages(entries);
  dram_.count_all_pages_as_used();
  for (const EntryId id : entries) {
    if (const Owners owners = table[id].owners) {
      dram_.pin(id, owners);
      pinned_.emplace_back(id, owners);
    }
    if (table[id].published()) list(id);
  }
  for (const EntryId id : prefixes) prefixes_.adopt(id);
  for (Namespace* space : spaces) namespaces_.close(*space);
}

void Adoption::take_pages(std::span<const EntryId> entries) {
  std::vector<Extent> extents;
  for (const EntryId id : entries) {
    uint64_t pages = 0;
    dram_.entries().for_each_extent(id, [&](Extent extent) {
      extents.push_back(extent);
      pages += extent.count;
    });
    const Entry& entry = dram_.entries()[id];
    if (pages != dram_.pages_for(entry.key.bytes) || entry.volume != 0) {
      throw std::runtime_error("an entry of its table is damaged");
    }
  }
  std::ranges::sort(extents, {}, &Extent::first);  // So the allocator has few holes at any time.
  for (const Extent& extent : extents) {
    if (!dram_.pages().take_exactly(extent)) throw std::runtime_error("its entries overlap");
  }
}

void Adoption::list(EntryId id) {
  Entry& entry = dram_.entries()[id];
  if (const Namespace* space = namespaces_.vouch_for(entry.key)) {
    const BlockId block = dram_.claim(space->first_group + entry.key.group, entry.key);
    if (dram_.entry_of(block, entry.key.space, entry.key.shard) != kNone) {
      throw std::runtime_error("its table lists a key twice");
    }
    const bool published = dram_.publish(block, id, space->shards_needed[entry.key.group]);
    if (published) namespaces_.entry_added(entry.key, &Namespace::dram);
    dram_.unclaim(block);
    if (published) return;
  }
  // Its namespace had no note yet, or no room for one, or another has the whole block.
  entry.state = EntryState::kUnlisted;
  dram_.destroy_if_unused(id);
}

void Adoption::narrow_to(Owners alive) {
  std::erase_if(pinned_, [&](const auto& pin) {
    if (pin.second & alive) return false;
    dram_.unpin(pin.first);
    return true;
  });
}

}  // namespace ucmd
