#pragma once

#include <array>
#include <cstdint>

namespace ucmd {

enum MissCause : size_t {
  kNeverStored,
  kEvicted,
  kOtherNamespace,
  kIncomplete,
  kDamaged,
  kTooSlow,
  kMissCauses,
};
using MissCounts = std::array<uint64_t, kMissCauses>;  // In blocks.

// Counted for the daemon, for each client and for each namespace.
struct Traffic {
  uint64_t lookups = 0;
  uint64_t handoffs = 0;  // Lookups of what a prefill engine has just stored, which saved no work.
  uint64_t engine_blocks = 0;  // The heads of prompts that engines had in their own caches.
  uint64_t requested_blocks = 0;
  uint64_t hit_blocks = 0;
  uint64_t searched_blocks = 0;  // The keys of loads and stores, as often as they were sent.
  uint64_t loaded_blocks = 0;
  uint64_t loaded_bytes = 0;
  uint64_t saved_tokens = 0;
  uint64_t stored_blocks = 0;
  uint64_t stored_bytes = 0;
  uint64_t essential_blocks = 0;  // Those of the stored ones that were for a hand-off, say.
  uint64_t declined_stores = 0;
  MissCounts misses{};
};

}  // namespace ucmd
