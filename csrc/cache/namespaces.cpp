#include "cache/namespaces.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "cache/description.h"
#include "ipc/family.h"

namespace ucmd {

Namespace& Namespaces::open(NamespaceSpec spec, EntryId note) {
  Namespace* known = find(spec.digest);
  if (known && known->spec.groups != spec.groups) {
    throw ProtocolError("a known namespace was opened with other block sizes");
  }
  Namespace& space = known ? *known : add(std::move(spec));
  ++space.attachments;  // First, since it may lose blocks as it joins a family.
  if (known && known->spec.description != spec.description) learn_names(*known, spec.description);
  if (note != kNone && space.note == kNone) {
    space.note = note;
    noted_.insert(&space);
  } else if (note != kNone) {  // A crash left two, and `learn_names` has merged them.
    notes_.remove(note);
  }
  return space;
}

Namespace& Namespaces::add(NamespaceSpec spec) {
  const Hash digest = spec.digest;
  Namespace& space = by_digest_.emplace(digest, Namespace{std::move(spec)}).first->second;
  const Description description = Description::parse(space.spec.description);
  space.block_tokens = description.block_tokens();
  space.is_private = description.is_private();
  space.serial = next_serial_++;
  by_serial_[space.serial] = &space;
  for (const GroupSpec& group : space.spec.groups) {
    const auto absent = std::ranges::count(group.shard_bytes, 0u);
    space.shards_needed.push_back(group.shard_bytes.size() - absent);
    space.group_bytes.push_back(
        std::accumulate(group.shard_bytes.begin(), group.shard_bytes.end(), uint64_t{0}));
    space.position_bytes += space.group_bytes.back();
  }
  space.slices = description.family;
  join_family(space);
  assign_quota(space);
  return space;
}

// Whatever it is offered must not put it among namespaces whose groups are other ones.
void Namespaces::join_family(Namespace& space) {
  const auto& groups = space.spec.groups;
  Hash digest = space.spec.digest;
  if (!space.is_private) digest = family_digest(space.slices).value_or(digest);
  for (const Namespace* other; (other = of_family(digest)); digest.low += 1) {
    if (!space.is_private && !other->is_private &&
        std::ranges::equal(other->spec.groups, groups, {}, &GroupSpec::window,
                           &GroupSpec::window)) {
      break;
    }
  }
  const auto [found, is_new] = families_.try_emplace(digest, Family{digest, space.first_group});
  Family& family = found->second;
  if (family.first_group == kNone) family.first_group = take_group_ids(groups.size());
  for (size_t group = 0; is_new && group < groups.size(); ++group) {
    by_group_[family.first_group + group] = &family;
  }
  family.members.push_back(&space);
  space.family = &family;
  space.first_group = family.first_group;
}

void Namespaces::leave_family(Namespace& space) {
  Family& family = *std::exchange(space.family, nullptr);
  std::erase(family.members, &space);
  if (!family.members.empty()) return;
  for (size_t group = 0; group < space.spec.groups.size(); ++group) {
    by_group_.erase(family.first_group + group);
  }
  families_.erase(Hash(family.digest));
}

const Namespace* Namespaces::of_family(const Hash& digest) const {
  const auto found = families_.find(digest);
  return found == families_.end() ? nullptr : found->second.members.front();
}

// The ids go round, passing over those that are in use.
GroupId Namespaces::take_group_ids(size_t count) {
  for (size_t run = 0; run < count; ++next_group_) {
    run = next_group_ == kNone || by_group_.contains(next_group_) ? 0 : run + 1;
  }
  return next_group_ - count;
}

void Namespaces::learn_names(Namespace& space, std::string_view offered) {
  Description description = Description::parse(space.spec.description);
  description.learn(Description::parse(offered));
  std::string text = description.text();
  if (text == space.spec.description) return;
  space.spec.description = std::move(text);
  // ucmd 0.1 knew no families, so what it stored learns of its own when an engine opens it.
  if (space.slices.empty() && space.family->members.size() == 1 && !description.family.empty()) {
    space.slices = description.family;
    const GroupId old_first_group = space.first_group;
    leave_family(space);
    join_family(space);
    if (space.first_group != old_first_group) on_regrouped(space, old_first_group);
  }
  assign_quota(space);
  if (space.note != kNone) write_note(space);
  on_renamed(space);
}

void Namespaces::set_quota_models(std::vector<std::string> models) {
  quota_models_ = std::move(models);
  for (auto& [digest, space] : by_digest_) {
    space.quota.reset();
    assign_quota(space);
  }
}

// A quota that gives one of its names comes before one that gives its model.
void Namespaces::assign_quota(Namespace& space) {
  if (space.quota || quota_models_.empty()) return;
  const Description description = Description::parse(space.spec.description);
  for (const auto covers : {&Description::has_name, &Description::is_of_model}) {
    const auto found = std::ranges::find_if(quota_models_, std::bind_front(covers, &description));
    if (found == quota_models_.end()) continue;
    space.quota = found - quota_models_.begin();
    return;
  }
}

// The new note is whole before the old one goes, so a crash in between finds at least one.
void Namespaces::write_note(Namespace& space) {
  NamespaceSpec spec = space.spec;
  if (notes_.notes_are_crowded()) {  // Labels must not cost another namespace its warm restart.
    Description description = Description::parse(spec.description);
    description.labels.clear();
    spec.description = description.text();
  }
  const std::vector<std::byte> packed = spec.pack();
  EntryId note = notes_.add_note(packed);
  if (note == kNone) note = displace_notes(space, packed);
  if (note == kNone) return;
  remove_note(space);
  space.note = note;
  space.unnoted_entries = 0;
  noted_.insert(&space);
}

// When the notes are full, the smallest and then the oldest namespaces give up their warm restart.
// One that is in use never does for a smaller one.
EntryId Namespaces::displace_notes(const Namespace& space, std::span<const std::byte> note) {
  std::vector<std::tuple<uint64_t, uint64_t, Namespace*>> others;
  for (Namespace* other : noted_) {
    const bool no_larger = other->dram.payload_bytes <= space.dram.payload_bytes;
    if (other != &space && (no_larger || (other->clients == 0 && space.clients > 0))) {
      others.emplace_back(other->dram.payload_bytes, other->serial, other);
    }
  }
  std::ranges::make_heap(others, std::greater());
  // Any other failure is a full /dev/shm, which fewer notes would not mend.
  for (; !others.empty() && !notes_.has_room_for_note(note.size()); others.pop_back()) {
    std::ranges::pop_heap(others, std::greater());
    remove_note(*std::get<Namespace*>(others.back()));
  }
  return notes_.add_note(note);
}

void Namespaces::renew_note(Namespace& space) {
  const bool wanted = space.dram.entries > 0 && !is_purging(space);
  if (wanted && space.note == kNone) write_note(space);
}

void Namespaces::remove_note(Namespace& space) {
  if (space.note == kNone) return;
  notes_.remove(std::exchange(space.note, kNone));
  noted_.erase(&space);
}

void Namespaces::begin_purge(const Hash& digest) {
  purging.insert(digest);
  if (Namespace* space = find(digest)) remove_note(*space);
}

void Namespaces::close(Namespace& space) {
  --space.attachments;
  some_closed = true;
  forget_if_unused(space);
}

Namespace* Namespaces::find(const Hash& digest) {
  return const_cast<Namespace*>(std::as_const(*this).find(digest));
}

const Namespace* Namespaces::find(const Hash& digest) const {
  const auto found = by_digest_.find(digest);
  return found == by_digest_.end() ? nullptr : &found->second;
}

const Namespace* Namespaces::vouch_for(const EntryKey& key) const {
  const Namespace* space = find(key.space);
  if (space == nullptr || key.group >= space->spec.groups.size()) return nullptr;
  const auto& shard_bytes = space->spec.groups[key.group].shard_bytes;
  const bool fits = key.shard < shard_bytes.size() && key.bytes == shard_bytes[key.shard];
  return fits && key.bytes > 0 ? space : nullptr;
}

void Namespaces::entry_added(const EntryKey& key, Usage Namespace::* tier) {
  Namespace& space = by_digest_.at(key.space);
  on_added(space, key.block);
  changes.note(space.family->digest, key.block);
  ++(space.*tier).entries;
  (space.*tier).payload_bytes += key.bytes;
  // One that has no note, for lack of room, tries again as it grows.
  if (space.note != kNone || tier != &Namespace::dram) return;
  if (space.dram.entries == 1 || std::has_single_bit(++space.unnoted_entries)) renew_note(space);
}

void Namespaces::entry_removed(const EntryKey& key, Usage Namespace::* tier) {
  Namespace& space = by_digest_.at(key.space);
  changes.note(space.family->digest, key.block);
  --(space.*tier).entries;
  (space.*tier).payload_bytes -= key.bytes;
  forget_if_unused(space);
}

std::optional<size_t> Namespaces::quota_of(GroupId group) const {
  const Namespace* some = of_group(group);
  if (some == nullptr) return std::nullopt;
  for (const Namespace* space : some->family->members) {
    if (space->quota) return space->quota;
  }
  return std::nullopt;
}

std::optional<uint64_t> Namespaces::for_some(uint64_t serial, size_t count,
                                             const std::function<void(Namespace&)>& visit) {
  auto next = by_serial_.lower_bound(serial);
  for (; count > 0 && next != by_serial_.end(); --count, ++next) visit(*next->second);
  return next == by_serial_.end() ? std::nullopt : std::optional(next->first);
}

void Namespaces::forget_if_unused(Namespace& space) {
  if (space.dram.entries > 0) return;
  // The notes have little room, and the drives may hold very many namespaces.
  remove_note(space);
  if (space.attachments + space.lower.entries > 0) return;
  leave_family(space);
  by_serial_.erase(space.serial);
  by_digest_.erase(Hash(space.spec.digest));
}

}  // namespace ucmd
