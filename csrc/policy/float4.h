#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace ucmd {

// Four numbers that are computed together, on any processor.
using Float4 [[gnu::vector_size(16)]] = float;
using Int4 [[gnu::vector_size(16)]] = int32_t;

inline Float4 float4_at(const float* first) {
  Float4 four;
  std::memcpy(&four, first, sizeof four);
  return four;
}

inline Float4 float4_at(const float* values, Int4 places) {
  return Float4{values[places[0]], values[places[1]], values[places[2]], values[places[3]]};
}

inline Float4 clamped(Float4 four, float least, float most) {
  four = four < least ? least : four;
  return four > most ? most : four;
}

inline Int4 whole_parts(Float4 four) { return __builtin_convertvector(four, Int4); }
inline Float4 fractions(Float4 four) {
  return four - __builtin_convertvector(whole_parts(four), Float4);
}

// Within 2 parts in 100,000. A power of 2 is a float's exponent, times a fitted polynomial.
inline Float4 sigmoids(Float4 logits) {
  const Float4 exponent = 127 - 1.44269504f * clamped(logits, -30, 30);
  const Float4 x = fractions(exponent);
  const Float4 mantissa = 1 + x * (0.693044f + x * (0.241283f + x * (0.052241f + x * 0.013427f)));
  return 1 / (1 + std::bit_cast<Float4>(whole_parts(exponent) << 23) * mantissa);
}

}  // namespace ucmd
