#include "cache/request_table.h"

#include <algorithm>

namespace ucmd {
namespace {

// Past either bound the least recently active request is forgotten. Its later stores then count as
// a request of their own.
constexpr uint32_t kSlotBits = 12;
constexpr uint32_t kMaxOpenRequests = 1 << kSlotBits;
constexpr uint32_t kMaxOpenKeys = 1 << 19;
constexpr uint32_t kMaxKeysOfRequest = 1 << 16;

}  // namespace

RequestTable::RequestTable(uint64_t pages) : by_key_(16 * kMaxOpenKeys) { fit(pages); }

// Prompts that are being stored can add up to several times what the arena holds.
void RequestTable::fit(uint64_t pages) { by_key_.reserve(std::max<uint64_t>(32 * pages, 1 << 16)); }

OpenRequest& RequestTable::open(const Namespace& space, uint64_t id, uint32_t first_position,
                                std::span<const Hash> keys) {
  while (in_use_.first != kNone && (keys_ + keys.size() > kMaxOpenKeys ||
                                    (free_.last == kNone && slots_.size() == kMaxOpenRequests))) {
    forget(slots_[in_use_.first]);
  }
  uint32_t slot = free_.last;
  if (slot == kNone) {
    slot = slots_.size();
    slots_.emplace_back();
  } else {
    links_.remove(free_, slot);
  }
  links_.append(in_use_, slot);
  if (id != 0) by_id_[id] = slot;
  keys_ += keys.size();

  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size())
      by_key_.prefetch(name_in(space, keys[i + kAhead], Purpose::kStored));
    by_key_.add(name_in(space, keys[i], Purpose::kStored), i << kSlotBits | slot);
  }
  return slots_[slot] = {.slot = slot,
                         .id = id,
                         .space = space.spec.digest,
                         .first_group = space.first_group,
                         .keys = {keys.begin(), keys.end()},
                         .first_position = first_position,
                         .prompt_keys = static_cast<uint32_t>(keys.size())};
}

void RequestTable::extend(const Namespace& space, OpenRequest& request, const Hash& key) {
  // A request that never ends reuses its last place, so it can still be followed.
  if (request.keys.size() == kMaxKeysOfRequest ||
      (keys_ >= 2 * kMaxOpenKeys && request.keys.size() > request.prompt_keys)) {
    request.keys.pop_back();
    --keys_;
  }
  by_key_.add(name_in(space, key, Purpose::kStored),
              request.keys.size() << kSlotBits | request.slot);
  request.keys.push_back(key);
  ++keys_;
}

void RequestTable::expect_load(const Namespace& space, OpenRequest& request,
                               std::span<const Hash> hit) {
  const std::pair ends(hit.front(), hit.back());
  if (std::exchange(request.unloaded_hit, ends) == ends) return;
  by_key_.add(name_in(space, ends.first, Purpose::kFirstHit), request.slot);
  by_key_.add(name_in(space, ends.second, Purpose::kLastHit), request.slot);
}

void RequestTable::touch(OpenRequest& request) {
  links_.remove(in_use_, request.slot);
  links_.append(in_use_, request.slot);
}

OpenRequest* RequestTable::by_id(uint64_t id) {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : &slots_[found->second];
}

RequestTable::Found RequestTable::by_key(const Namespace& space, const Hash& key) {
  const auto value = by_key_.find(name_in(space, key, Purpose::kStored));
  if (!value) return {};
  OpenRequest& request = slots_[*value % kMaxOpenRequests];
  const uint32_t index = *value >> kSlotBits;
  if (request.first_group != space.first_group || index >= request.keys.size()) return {};
  return request.keys[index] == key ? Found{&request, request.first_position + index} : Found{};
}

OpenRequest* RequestTable::take_load(const Namespace& space, const Hash& first_key,
                                     const Hash& last_key) {
  for (const bool exact : {true, false}) {
    const uint64_t name = exact ? name_in(space, last_key, Purpose::kLastHit)
                                : name_in(space, first_key, Purpose::kFirstHit);
    while (const auto value = by_key_.take(name)) {
      OpenRequest& request = slots_[*value % kMaxOpenRequests];
      const auto& hit = request.unloaded_hit;
      if (request.first_group != space.first_group || !hit) continue;
      if (hit->first != first_key || (exact && hit->second != last_key)) continue;
      request.unloaded_hit.reset();
      return &request;
    }
  }
  return nullptr;
}

void RequestTable::forget(OpenRequest& request) {
  on_forget(request);
  if (by_id(request.id) == &request) by_id_.erase(request.id);
  keys_ -= request.keys.size();
  links_.remove(in_use_, request.slot);
  links_.append(free_, request.slot);
  request = {};
}

}  // namespace ucmd
