#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ucmd {

// A block hash or a namespace digest.
struct Hash {
  uint64_t low = 0;
  uint64_t high = 0;
  bool operator==(const Hash&) const = default;
};

// Callers may use counters as keys, so a table position has to depend on every bit.
inline uint64_t scramble(const Hash& hash, uint64_t salt = 0) {
  auto fold = [](uint64_t left, uint64_t right) {
    const auto product = static_cast<unsigned __int128>(left) * right;
    return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  };
  return fold(fold(hash.low ^ salt, 0x9e3779b97f4a7c15) ^ hash.high, 0xd1b54a32d192ed03);
}

struct HashHasher {
  size_t operator()(const Hash& hash) const { return scramble(hash); }
};

// The hash of a key of 16 bytes or more. A longer key is digested rather than cut, because two
// keys may differ in their last bytes alone.
Hash hash_of_key(std::span<const std::byte> key);

}  // namespace ucmd
