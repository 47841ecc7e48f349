#pragma once

#include <deque>
#include <optional>
#include <unordered_map>

#include "cache/holds.h"
#include "cache/namespaces.h"
#include "policy/ghosts.h"
#include "policy/lists.h"

namespace ucmd {

// One lookup, as the statistics count it.
struct LookupCounts {
  AttachmentId client;
  uint32_t engine_blocks;
  uint32_t requested_blocks;
  uint32_t hit_blocks;
  MissCounts misses;
  bool handoff;
};

// What the daemon knows of one request of an engine. Positions count from its prompt's first block.
struct OpenRequest {
  uint32_t slot = kNone;
  uint64_t id = 0;              // 0 if no lookup came before its stores.
  Hash space;                   // Of its first message.
  GroupId first_group = kNone;  // Any namespace of that family may go on with it.
  bool named = false;           // The client chose its id.
  bool begun = false;           // One of its blocks has been loaded or offered.
  bool ended = false;  // Stores may still come, but a lookup with its id is another request's.
  uint32_t lookups = 0;
  Time active_at{};

  // The prompt's keys from `first_position` on, which are those that were missing, and then the
  // last key of each store that went beyond them.
  std::vector<Hash> keys{};
  uint32_t first_position = 0;
  uint32_t prompt_keys = 0;                             // How many of `keys` are the prompt's.
  std::optional<std::pair<Hash, Hash>> unloaded_hit{};  // Its first and last keys.

  // How many leading blocks the cache takes, once it is judged.
  std::optional<uint32_t> admitted{};
  Time refused_at{};
  std::optional<TaskLabel> task{};
  uint32_t reply_tokens = 0;
  // A named request counts once: by its first answer, or by a later one that it goes on to load.
  std::optional<LookupCounts> uncounted{};
  std::optional<LookupCounts> later_answer{};

  // See Protection.
  bool essential = false;
  std::vector<BlockId> prefix_ends{};  // One for each group of full attention.
  std::vector<BlockId> windows{};
  Time protected_until{};

  uint32_t prompt_end() const { return first_position + prompt_keys; }
  void refuse_from(uint32_t position, Time now) {
    admitted = std::min(admitted.value_or(kAllBlocks), position);
    refused_at = now;
  }
};

// The latest requests, by their ids and by their keys. The stores of a request may come from any
// process and name no id, so the keys are what joins them to it. A key leads to the latest request
// that has it.
class RequestTable {
 public:
  struct Found {
    OpenRequest* request = nullptr;
    uint32_t position = 0;  // Past the prompt's end, it tells only that much.
    explicit operator bool() const { return request != nullptr; }
  };

  explicit RequestTable(uint64_t pages);
  // Call it often, since a large table comes only at a later call.
  void fit(uint64_t pages);

  // Told of a request before it is forgotten to make room.
  std::function<void(OpenRequest&)> on_forget;

  OpenRequest& operator[](uint32_t slot) { return slots_[slot]; }
  // Takes the id over from any earlier request. References last until the next `open`.
  OpenRequest& open(const Namespace& space, uint64_t id, uint32_t first_position,
                    std::span<const Hash> keys);
  void extend(const Namespace& space, OpenRequest& request, const Hash& key);
  void expect_load(const Namespace& space, OpenRequest& request, std::span<const Hash> hit);
  // Makes it the last to be forgotten.
  void touch(OpenRequest& request);

  void back() { by_key_.back(); }
  OpenRequest* by_id(uint64_t id);
  Found by_key(const Namespace& space, const Hash& key);
  // The request that expects a load that ends as this one does, or else one that begins so, since
  // an engine may load less than it found. A request expects only one.
  OpenRequest* take_load(const Namespace& space, const Hash& first_key, const Hash& last_key);

  template <typename Visit>
  void for_each(Visit visit) {
    for (uint32_t slot = in_use_.first; slot != kNone; slot = links_.after(slot))
      visit(slots_[slot]);
  }

 private:
  void forget(OpenRequest& request);

  std::deque<OpenRequest> slots_;
  Links links_;
  List in_use_;  // Least recently active first.
  List free_;
  size_t keys_ = 0;
  std::unordered_map<uint64_t, uint32_t> by_id_;
  // A slot and an index into its keys. They are checked when read, so none is ever removed.
  Ghosts by_key_;
};

enum class Purpose : uint8_t { kStored = 1, kFirstHit, kLastHit, kChosenId, kKeyAsId, kEnd };

// Keys that are alike in two families, or that are used for two purposes, get unrelated names.
inline uint64_t name_in(const Namespace& space, const Hash& key, Purpose purpose) {
  const uint64_t salt = uint64_t{space.first_group} << 8 | static_cast<uint8_t>(purpose);
  return scramble(key, salt * 0x9e3779b97f4a7c15);
}

}  // namespace ucmd
