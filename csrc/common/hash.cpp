#include "common/hash.h"

#include <bit>
#include <cstring>

namespace ucmd {
namespace {

// SipHash-1-3 with a 128-bit result and an all-zero key. Stored keys depend on it.
class SipHash {
 public:
  void absorb(uint64_t word) {
    d_ ^= word;
    round();
    a_ ^= word;
  }

  Hash finish() {
    c_ ^= 0xee;
    const uint64_t low = squeeze();
    b_ ^= 0xdd;
    return {low, squeeze()};
  }

 private:
  void round() {
    a_ += b_;
    c_ += d_;
    b_ = std::rotl(b_, 13) ^ a_;
    d_ = std::rotl(d_, 16) ^ c_;
    a_ = std::rotl(a_, 32) + d_;
    c_ += b_;
    b_ = std::rotl(b_, 17) ^ c_;
    d_ = std::rotl(d_, 21) ^ a_;
    c_ = std::rotl(c_, 32);
  }

  uint64_t squeeze() {
    for (int i = 0; i < 3; ++i) round();
    return a_ ^ b_ ^ c_ ^ d_;
  }

  uint64_t a_ = 0x736f6d6570736575;
  uint64_t b_ = 0x646f72616e646f6d ^ 0xee;
  uint64_t c_ = 0x6c7967656e657261;
  uint64_t d_ = 0x7465646279746573;
};

}  // namespace

Hash hash_of_key(std::span<const std::byte> key) {
  if (key.size() == sizeof(Hash)) {
    Hash hash;
    std::memcpy(&hash, key.data(), sizeof hash);
    return hash;
  }
  SipHash state;
  const uint64_t length = key.size();
  for (uint64_t word; key.size() >= sizeof word; key = key.subspan(sizeof word)) {
    std::memcpy(&word, key.data(), sizeof word);
    state.absorb(word);
  }
  uint64_t rest = length << 56;
  for (size_t i = 0; i < key.size(); ++i) rest |= static_cast<uint64_t>(key[i]) << (8 * i);
  state.absorb(rest);
  return state.finish();
}

}  // namespace ucmd
