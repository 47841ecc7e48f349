#include "client/stream_copy.h"

#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ucmd {
namespace {

void copy_with_memcpy(const Layout& layout, std::span<const Segment> tiles, bool storing) {
  for (const Segment& tile : tiles) {
    layout.for_each_piece(tile, [&](Address tensor, Address packed, uint32_t bytes) {
      std::memcpy(reinterpret_cast<void*>(storing ? packed : tensor),
                  reinterpret_cast<const void*>(storing ? tensor : packed), bytes);
    });
  }
}

#if defined(__x86_64__)

constexpr size_t kLine = 64;

struct Piece {
  char* to = nullptr;
  const char* from = nullptr;
  size_t bytes = 0;
};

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

// Streams the whole cache lines of the destination. Its ragged ends get ordinary stores.
template <typename Vectors>
void stream(Piece piece) {
  const size_t head = std::min(piece.bytes, -reinterpret_cast<uintptr_t>(piece.to) % kLine);
  const size_t tail = head + (piece.bytes - head) / kLine * kLine;
  if (head > 0) std::memcpy(piece.to, piece.from, head);
  for (size_t at = head; at < tail; at += kLine) {
    Vectors::stream_line(piece.to + at, piece.from + at);
  }
  if (tail < piece.bytes) std::memcpy(piece.to + tail, piece.from + tail, piece.bytes - tail);
}

// The hardware cannot guess where the next scattered piece is, so it is told a few pieces ahead.
void prefetch(Piece piece, bool storing) {
  constexpr size_t kLeadBytes = 1024;
  if (storing) {
    const size_t lead = std::min(piece.bytes, kLeadBytes);
    for (size_t at = 0; at < lead; at += kLine) __builtin_prefetch(piece.from + at, 0, 2);
    __builtin_prefetch(piece.from + lead - 1, 0, 2);
  } else if ((reinterpret_cast<uintptr_t>(piece.to) | piece.bytes) % kLine != 0) {
    __builtin_prefetch(piece.to, 1);
    __builtin_prefetch(piece.to + piece.bytes - 1, 1);
  }
}

template <typename Vectors>
void stream_tiles(const Layout& layout, std::span<const Segment> tiles, bool storing) {
  constexpr size_t kLeadPieces = 4;
  Piece waiting[kLeadPieces];
  size_t next = 0;
  for (const Segment& tile : tiles) {
    layout.for_each_piece(tile, [&](Address tensor, Address packed, uint32_t bytes) {
      const Piece piece{reinterpret_cast<char*>(storing ? packed : tensor),
                        reinterpret_cast<const char*>(storing ? tensor : packed), bytes};
      prefetch(piece, storing);
      stream<Vectors>(waiting[next % kLeadPieces]);
      waiting[next++ % kLeadPieces] = piece;
    });
  }
  for (size_t i = 0; i < kLeadPieces; ++i) stream<Vectors>(waiting[(next + i) % kLeadPieces]);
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
