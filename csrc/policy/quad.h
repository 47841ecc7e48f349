#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

namespace ucmd {

// Four numbers that are computed together, on any processor.
using Quad [[gnu::vector_size(16)]] = float;
using WholeQuad [[gnu::vector_size(16)]] = int32_t;

inline Quad quad_at(const float* first) {
  Quad quad;
  std::memcpy(&quad, first, sizeof quad);
  return quad;
}

inline Quad quad_at(const float* values, WholeQuad places) {
  return Quad{values[places[0]], values[places[1]], values[places[2]], values[places[3]]};
}

inline Quad clamped(Quad quad, float least, float most) {
  quad = quad < least ? least : quad;
  return quad > most ? most : quad;
}

inline WholeQuad whole_parts(Quad quad) { return __builtin_convertvector(quad, WholeQuad); }
inline Quad fractions(Quad quad) { return quad - __builtin_convertvector(whole_parts(quad), Quad); }

// Within 2 parts in 100,000. A power of 2 is a float's exponent, times a fitted polynomial.
inline Quad sigmoids(Quad logits) {
  const Quad exponent = 127 - 1.44269504f * clamped(logits, -30, 30);
  const Quad x = fractions(exponent);
  const Quad mantissa = 1 + x * (0.693044f + x * (0.241283f + x * (0.052241f + x * 0.013427f)));
  return 1 / (1 + std::bit_cast<Quad>(whole_parts(exponent) << 23) * mantissa);
}

}  // namespace ucmd
