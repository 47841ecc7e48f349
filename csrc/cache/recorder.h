#pragma once

#include <string>
#include <vector>

#include "cache/grant.h"

namespace ucmd {

// Notes requests and stores for `ucmctl trace`, which fetches the notes and puts them together.
// It costs nothing while it is off, and drops notes rather than outgrow its bound.
class Recorder {
 public:
  enum class Kind : uint8_t { kLookup, kLoad, kStore, kEnd };
  struct Note {
    Kind kind;
    Time time;
    Hash space;
    uint64_t position_bytes;
    std::vector<Hash> keys;
    std::optional<Hash> parent{};
    uint32_t keys_before = 0;
    uint32_t decoded_keys = 0;  // Among these keys.
    std::string task{};
    uint64_t request = 0;  // Of a lookup or an end.
    uint32_t engine_keys = 0;
    uint32_t loadable_keys = kAllBlocks;
    uint32_t reply_tokens = 0;
    std::vector<GroupSpec> groups{};  // Unless there is only one, of one shard and no window.
  };
  struct Batch {
    std::vector<Note> notes;
    uint64_t dropped = 0;
  };

  // Returns the notes since the last call, and says whether to take more.
  Batch drain(bool keep_recording);

  void requested(const Namespace& space, uint64_t request, std::span<const Hash> keys,
                 uint32_t engine_keys, uint32_t loadable_keys, std::string_view task, Time now);
  void ended(const Namespace& space, uint64_t request, uint32_t reply_tokens, Time now);
  void transferred(const Chain& chain, std::span<const Hash> keys, bool storing);

 private:
  Note* add(Kind kind, const Namespace& space, std::span<const Hash> keys, Time now);

  bool recording_ = false;
  Batch batch_;
  size_t bytes_ = 0;
};

}  // namespace ucmd
