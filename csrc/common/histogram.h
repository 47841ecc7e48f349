#pragma once

#include <array>
#include <bit>

#include "common/waiting.h"

namespace ucmd {

// Bucket n counts the times of up to 2^n microseconds. The last has all that are longer, too.
struct Histogram {
  std::array<uint64_t, 25> buckets{};
  Duration total{};

  void add(Duration time) {
    const uint64_t microseconds = std::chrono::ceil<std::chrono::microseconds>(time).count();
    const size_t bucket = std::bit_width(std::max<uint64_t>(microseconds, 1) - 1);
    ++buckets[std::min(bucket, buckets.size() - 1)];
    total += time;
  }
};

}  // namespace ucmd
