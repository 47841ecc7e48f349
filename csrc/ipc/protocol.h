#pragma once

// The messages on an attachment's rings. docs/protocol.md describes the exchange, and how it may
// grow: a field or a number that has been released keeps its place and its meaning.

#include <algorithm>
#include <array>
#include <bitset>
#include <cstring>
#include <string>

#include "common/hash.h"
#include "common/memory.h"
#include "ipc/ring.h"

namespace ucmd {

// Peers of different versions refuse each other, so an addition is a feature, not a new version.
constexpr uint32_t kProtocolVersion = 3;

constexpr size_t kMaxMessageKeys = 8192;
constexpr size_t kMaxLookupKeys = 1 << 20;
constexpr size_t kMaxLocatedKeys = 1 << 17;  // So that the reply fits in a ring.
constexpr size_t kMaxGrantBlocks = 4096;
constexpr size_t kMaxGrantPlacements = 15000;  // As many as fit in a ring.
constexpr uint64_t kClientShare = 4;           // One client pins at most this fraction of a tier.
constexpr size_t kMaxGroups = 256;
constexpr size_t kMaxShards = 256;
constexpr size_t kMaxDescriptionBytes = 128 << 10;
constexpr size_t kMaxTaskBytes = 64;
constexpr uint32_t kMaxBlockBytes = 1 << 30;
constexpr uint32_t kAllBlocks = UINT32_MAX;

// Where pages are: the arena, or one of the GPU pools, which count from 1.
using Place = uint16_t;
constexpr Place kDram = 0;
constexpr Place kMaxPlaces = 32;

// A client maps more than the arena has, so that it can grow. Memory that it lost and has regained
// is other memory, which matters to a driver that has pinned the old.
struct alignas(8) ArenaSize {
  uint32_t pages;
  uint32_t epoch;  // How often it has been resized.
};

struct SharedRings {
  Ring requests;
  Ring replies;
  alignas(128) std::atomic<uint32_t> hung_up;  // The daemon serves these rings no more.
  // A futex, whose low 16 bits change when a kPending is worth asking again.
  std::atomic<uint32_t> progress;
  std::atomic<uint32_t> has_stores;  // Without shared stores, a kPolling lookup is of no use.
  std::atomic<uint32_t> hold_milliseconds;
  std::atomic<ArenaSize> arena;
  uint32_t spare[250];  // Zeros. Later fields go here, so that every release maps the same size.
};
static_assert(sizeof(SharedRings) == 2 * sizeof(Ring) + 1024);

// A client awaits one reply at a time, so replies need no sequence number.
enum class Op : uint32_t {
  kOpen = 1,  // Body: a packed NamespaceSpec. Reply: `id`, to pass as `space`.
  kKeys,      // Body: leading keys of a kMatch too long for one message.
  kMatch,     // Body: a prompt's keys. `id` names its request, or is 0.
              // Reply: `count` from `start` on, `id` of the hold, and a bitmap of usable lengths.
  kRenew,     // Extends the hold `id`. Reply: `count` is 1 if it was still there.
  kDropHold,  // Ends the hold `id`. No reply.
  kAcquire,   // Body: keys. Pins `count` leading blocks as the grant `id`. Reply: placements.
  kReserve,   // Body: keys. Gives pages for those of `count` leading blocks that need them.
  kCommit,    // Publishes what was written under the grant `id`, and ends it.
              // Reply: `count` blocks are in place, and `present` of them are new.
  kRelease,   // Ends the grant `id`, if there is one, and publishes nothing. No reply.
  kEnd,       // The request `id` is over, after `reply_tokens`. No reply.
  kClose,     // Ends the use of `space`, whose id may be given again. No reply. Feature: "close".
  // These take keys as a kMatch does.
  kLocate,    // Reply: BlockTier for each block of the longest hit.
  kPrefetch,  // Reply: `count` in DRAM, and kPending while more is coming, as `present` grows.
  kPin,       // For `pin_milliseconds`, or with 0 no longer. Reply: `count` pinned, or pins ended.
  kSlices,    // Reply: the packed NamespaceSpec of `source`, described only by its family's line.
};

enum RequestFlags : uint16_t {
  kFirstKeys = 1,        // kKeys, kMatch: no earlier part belongs to this lookup.
  kHoldUntilUsed = 2,    // kMatch: this client's next transfer of the blocks ends the hold.
  kUncounted = 4,        // kMatch: part of a load, so no lookup as far as statistics go.
  kHasParent = 8,        // kReserve, kAcquire: `parent` is set.
  kNoReply = 16,         // The client awaits none: with kCommit, or an unknown operation.
  kDurable = 32,         // kReserve: kPending while the drives are behind. No other store is.
  kPolling = 64,         // kMatch: no lookup. Reply: kPending while the shared stores are asked.
  kAfresh = 128,         // With kPolling: the answer to an earlier poll will not do.
  kEssential = 256,      // kReserve: the policy may not decline it.
  kHandoff = 512,        // kMatch, kAcquire: a prefill engine has just stored it, so it is no hit.
  kFollowsGrant = 1024,  // kReserve: `parent` is in a grant that this client has yet to commit.
  kNoLoad = 2048,  // With kPolling: no load follows, so what is found is read as for kPrefetch.
};

using TaskLabel = std::array<char, kMaxTaskBytes>;  // Padded with NULs.
inline std::string_view text_of(const TaskLabel& label) {
  return {label.data(), strnlen(label.data(), label.size())};
}

struct Request {
  Op op{};
  uint32_t space = 0;
  uint64_t id = 0;
  uint16_t group = 0;
  uint16_t shard = 0;
  uint16_t flags = 0;
  Place home_pool = kDram;      // The pool on the client's own GPU, which it keeps filled.
  uint32_t readable_pools = 0;  // A bit for each place that the client can read.
  uint32_t max_dram_bytes = 0;  // Bounds a grant, though never to less than one block.
  // The part of a prompt to look up. The engine has what comes before it.
  uint32_t start = 0;
  uint32_t limit = kAllBlocks;
  uint32_t reply_tokens = 0;
  uint32_t floor = 0;  // See `floored_groups`.
  Hash parent{};
  // A transfer takes several grants, and these place this one within it.
  Hash last_key{};
  uint32_t first_position = 0;
  uint32_t transfer_keys = 0;
  uint32_t decoded_keys = 0;  // How many of the transfer's last keys are decode output.
  uint32_t pin_milliseconds = 0;
  TaskLabel task{};
  // kMatch: windowed groups whose blocks before the position `floor` the engine will never read.
  std::bitset<kMaxGroups> floored_groups{};
  uint64_t salt = 0;  // kReserve, kPin: its digest, or 0 for none.
  // kAcquire: another namespace of the family, and those of its shards that the client gathers its
  // own from. With no shards, it reads its own entries.
  Hash source{};
  std::bitset<kMaxShards> source_shards{};
};

// Fastest first. The last is for a block before a window, which a hit does without.
enum class BlockTier : uint8_t { kHbm, kDram, kSsd, kStore, kUnneeded };

enum class Verdict : uint32_t {
  kMore,         // The grant stopped at a limit on its size; ask again for the rest.
  kEnd,          // The next block is a miss, or cannot be stored.
  kBusy,         // The client holds its whole share; ask again once a grant has ended.
  kPending,      // The next block waits for a lower tier; ask again once `progress` has changed.
  kUnsupported,  // The daemon does not know the operation.
  kOtherSource,  // The next block is not of `source`. Body: the digest of its namespace.
};

struct Reply {
  Verdict verdict = Verdict::kMore;
  uint32_t count = 0;
  uint64_t id = 0;
  // For a lookup that names its request. Both count from the prompt's first block.
  uint32_t present = 0;            // The blocks that every group of full attention has.
  uint32_t admitted = kAllBlocks;  // The blocks that the cache will take.
};

// One extent of one block of a grant. A block's extents come in order, shard after shard.
struct Placement {
  uint32_t position;  // Among the request's keys.
  Place place;
  uint16_t writing;  // A load writes too, when it fills its home pool.
  uint32_t first_page;
  uint32_t pages;
};

struct GroupSpec {
  uint32_t window = 0;                // In blocks; 0 for full attention.
  std::vector<uint32_t> shard_bytes;  // One block's size in each shard; 0 if it lacks the group.
  bool operator==(const GroupSpec&) const = default;
};

struct NamespaceSpec {
  Hash digest;
  std::vector<GroupSpec> groups;
  std::string description;  // For operators; opaque here.

  std::vector<std::byte> pack() const;
  static NamespaceSpec unpack(std::span<const std::byte> body);
  bool windowed() const;
};

// Takes a value off the front of a message.
template <typename T>
T take(std::span<const std::byte>& message) {
  if (message.size() < sizeof(T)) throw ProtocolError("a message is cut short");
  T value;
  std::memcpy(&value, message.data(), sizeof value);
  message = message.subspan(sizeof value);
  return value;
}

// A message is the size of its header, the header, and a body.
inline bool send(RingWriter& ring, std::span<const std::byte> header,
                 std::span<const std::byte> body, size_t spare = 0) {
  return ring.push({bytes_of<uint64_t>(header.size()), header, body}, spare);
}

// The other side's header may be longer or shorter. Fields that it lacks keep their defaults.
template <typename Header>
Header take_header(std::span<const std::byte>& message) {
  const auto bytes = take<uint64_t>(message);
  if (bytes > message.size()) throw ProtocolError("a message is cut short");
  if (bytes == 0 || bytes % 8 != 0) throw ProtocolError("a header has an impossible size");
  Header header;
  std::memcpy(static_cast<void*>(&header), message.data(), std::min<size_t>(bytes, sizeof header));
  message = message.subspan(bytes);
  return header;
}

// Views the rest of a message as an array. Headers are sized to keep it aligned.
template <typename T>
std::span<const T> array_of(std::span<const std::byte> body) {
  static_assert(sizeof(Request) % 8 == 0 && sizeof(Reply) % 8 == 0 && alignof(T) <= 8);
  if (body.size() % sizeof(T) != 0) throw ProtocolError("a message ends inside an element");
  return {reinterpret_cast<const T*>(body.data()), body.size() / sizeof(T)};
}

}  // namespace ucmd
