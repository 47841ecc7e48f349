#include "client/stream_copy.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucmd {
namespace {

constexpr size_t kLine = 64;
// The hardware cannot guess where the next scattered piece is, and stops at every page boundary.
// So pieces are cut into slices, and each is fetched this many slices before its turn.
constexpr size_t kSliceBytes = 1024;
constexpr size_t kLeadSlices = 16;
constexpr uint32_t kStripeBytes = 4096;

struct Slice {
  char* to = nullptr;
  const char* from = nullptr;
  size_t bytes = 0;
};

// Without the empty statement, GCC deletes any call to a function that only prefetches.
template <bool kWriting = false>
void prefetch(const char* address) {
  __builtin_prefetch(address, kWriting, 2);
  asm volatile("");
}

// Fetches every line that holds one of the bytes from `begin` to `end`.
template <bool kWriting = false>
void prefetch(const char* begin, const char* end) {
  if (begin >= end) return;
  for (begin -= reinterpret_cast<uintptr_t>(begin) % kLine; begin < end; begin += kLine) {
    prefetch<kWriting>(begin);
  }
}

// Calls step(now, later) to copy each slice and to fetch a later one. Either may be empty.
template <typename Step>
void walk(const Layout& layout, std::span<const Segment> tiles, bool storing, Step step) {
  Slice waiting[kLeadSlices];
  size_t next = 0;
  const auto push = [&](Slice slice) {
    step(std::exchange(waiting[next++ % kLeadSlices], slice), slice);
  };
  const auto cut_up = [&](Address tensor, Address packed, size_t bytes) {
    Address to = storing ? packed : tensor;
    Address from = storing ? tensor : packed;
    while (bytes > 0) {
      // Cuts fall between the destination's cache lines, so they add no ragged ends.
      const size_t cut = bytes <= kSliceBytes ? bytes : kSliceBytes - to % kLine;
      push({reinterpret_cast<char*>(to), reinterpret_cast<const char*>(from), cut});
      to += cut, from += cut, bytes -= cut;
    }
  };
  const uint32_t longest = std::ranges::max(tiles, {}, &Segment::bytes).bytes;
  const uint32_t stripe = copies_in_stripes(layout, storing) ? kStripeBytes : longest;
  for (uint32_t done = 0; done < longest; done += stripe) {
    for (const Segment& tile : tiles) {
      if (done >= tile.bytes) continue;
      const uint32_t bytes = std::min(stripe, tile.bytes - done);
      layout.for_each_piece({tile.address + done, tile.block_id, tile.offset + done, bytes},
                            cut_up);
    }
  }
  for (size_t i = 0; i < kLeadSlices; ++i) push({});
}

void copy_with_memcpy(const Layout& layout, std::span<const Segment> tiles, bool storing) {
  walk(layout, tiles, storing, [](Slice now, Slice later) {
    prefetch(later.from, later.from + later.bytes);
    prefetch<true>(later.to, later.to + later.bytes);
    if (now.bytes > 0) std::memcpy(now.to, now.from, now.bytes);
  });
}

#if defined(__x86_64__)

struct Avx512 {
  [[gnu::target("avx512f")]] static void stream_line(char* to, const char* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
};

struct Avx {
  [[gnu::target("avx")]] static void stream_line(char* to, const char* from) {
    for (int i = 0; i < 2; ++i) {
      _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i,
                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from) + i));
    }
  }
};

struct Sse2 {
  static void stream_line(char* to, const char* from) {
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
    }
  }
};

// Streams the whole cache lines of the destination. Its ragged ends get ordinary stores, which read
// their lines first.
template <typename Vectors>
void stream(Slice now, Slice later) {
  const auto ragged = [](const char* at) { return reinterpret_cast<uintptr_t>(at) % kLine != 0; };
  if (ragged(later.to)) prefetch<true>(later.to);
  if (ragged(later.to + later.bytes)) prefetch<true>(later.to + later.bytes - 1);

  const size_t head = std::min(now.bytes, -reinterpret_cast<uintptr_t>(now.to) % kLine);
  const size_t tail = head + (now.bytes - head) / kLine * kLine;
  if (head > 0) std::memcpy(now.to, now.from, head);
  size_t fetched = 0;
  for (size_t at = head; at < tail; at += kLine) {
    if (fetched < later.bytes) prefetch(later.from + std::exchange(fetched, fetched + kLine));
    Vectors::stream_line(now.to + at, now.from + at);
  }
  if (tail < now.bytes) std::memcpy(now.to + tail, now.from + tail, now.bytes - tail);
  if (fetched < later.bytes) {
    prefetch(later.from + fetched, later.from + later.bytes);
  } else if (ragged(later.from)) {
    prefetch(later.from + later.bytes - 1);
  }
}

template <typename Vectors>
void stream_tiles(const Layout& layout, std::span<const Segment> tiles, bool storing) {
  walk(layout, tiles, storing, [](Slice now, Slice later) { stream<Vectors>(now, later); });
  _mm_sfence();
}

// Flattening compiles the whole loop once for each instruction set.
[[gnu::target("avx512f"), gnu::flatten]] void copy_with_avx512(const Layout& layout,
                                                               std::span<const Segment> tiles,
                                                               bool storing) {
  stream_tiles<Avx512>(layout, tiles, storing);
}

[[gnu::target("avx"), gnu::flatten]] void copy_with_avx(const Layout& layout,
                                                        std::span<const Segment> tiles,
                                                        bool storing) {
  stream_tiles<Avx>(layout, tiles, storing);
}

#endif

std::vector<std::pair<std::string, CopyTiles>> available() {
  std::vector<std::pair<std::string, CopyTiles>> copiers;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) copiers.emplace_back("avx512", copy_with_avx512);
  if (__builtin_cpu_supports("avx")) copiers.emplace_back("avx", copy_with_avx);
  copiers.emplace_back("sse2", stream_tiles<Sse2>);
#endif
  copiers.emplace_back("memcpy", copy_with_memcpy);
  return copiers;
}

}  // namespace

bool copies_in_stripes(const Layout& layout, bool storing) {
  return storing && layout.block_bytes() / layout.runs().size() < kStripeBytes;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, copy] : available()) names.push_back(name);
  return names;
}

CopyTiles tile_copier(std::string_view instruction_set) {
  for (const auto& [name, copy] : available()) {
    if (name == instruction_set) return copy;
  }
  throw std::invalid_argument("this processor lacks " + std::string(instruction_set));
}

}  // namespace ucmd
