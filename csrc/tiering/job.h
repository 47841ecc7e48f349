#pragma once

// What the ring thread asks of a backend's worker, and what the worker answers.

#include <vector>

#include "cache/entry_table.h"
#include "cache/namespaces.h"

namespace ucmd {

enum class JobKind : uint8_t {
  kExists,  // Says which entries a shared store has, for a lookup.
  kTouch,   // The same, only to make them the last that the store evicts.
  kRead,
  kWrite,
};
constexpr size_t kJobKinds = 4;

// The pages that a job names are the worker's until it answers or has exited.
struct Job {
  uint64_t id = 0;
  JobKind kind{};
  std::vector<EntryKey> entries{};
  // For each entry of a read or a write: the checksum that a drive must find, the number of ranges
  // in the arena and on the drive, and then each of those ranges as an offset and a size.
  std::vector<uint64_t> places{};
  std::vector<Stamp> stamps{};  // For a write.
  uint64_t cutoff = 0;          // For a read: a store may delete what was stored before it.
  std::vector<Hash> before{};   // For kExists: the prompt's keys that lead up to the first entry.
  bool leading = false;         // For a store: no block is of use after one that is missing.
  // For a store: the packed specs of its namespaces that name a family, by their digests.
  std::vector<std::pair<Hash, std::vector<std::byte>>> specs{};

  void introduce(const Namespace& space) {
    const Hash& digest = space.spec.digest;
    auto is_it = [&](const auto& spec) { return spec.first == digest; };
    if (space.slices.empty() || std::ranges::any_of(specs, is_it)) return;
    specs.emplace_back(digest, space.spec.pack());
  }
};

// An entry's result is one of these, or else the bytes that were moved, or 1 if it exists. With
// 2 and on, its block exists as that of the first of the outcome's `siblings`, and on.
constexpr int64_t kMissing = 0;  // Or, of a write: the store had it already.
constexpr int64_t kDamagedBytes = -1;
constexpr int64_t kFailed = -2;  // Nothing is known of it, so it is worth another try.

struct Outcome {
  std::vector<int64_t> results;
  std::vector<uint64_t> checksums;  // Of what a drive wrote.
  std::vector<Stamp> stamps;        // Of what was read from a store.
  std::vector<NamespaceSpec> siblings{};
};

}  // namespace ucmd
