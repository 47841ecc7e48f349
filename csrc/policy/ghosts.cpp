#include "policy/ghosts.h"

#include <algorithm>

namespace ucmd {

void Ghosts::reserve(uint64_t wanted) {
  const uint64_t count = std::min({divide_up(wanted, kWays), max_buckets_, uint64_t{UINT32_MAX}});
  if (count <= 2 * bucket_count_) return;
  release();
  // Fresh pages are zero and are backed as they are touched, so no request waits for them all.
  buckets_ = static_cast<Bucket*>(map_private(count * sizeof(Bucket)));
  bucket_count_ = count;
}

void Ghosts::release() {
  if (bucket_count_ > 0) unmap_private(buckets_, bytes());
  bucket_count_ = 0;
}

size_t Ghosts::way_of(uint64_t name) const {
  if (bucket_count_ == 0) return kWays;
  const auto& fingerprints = buckets_[bucket_of(name)].fingerprints;
  return std::ranges::find(fingerprints, fingerprint_of(name)) - fingerprints.begin();
}

std::optional<uint32_t> Ghosts::find(uint64_t name) const {
  const size_t way = way_of(name);
  return way == kWays ? std::nullopt : std::optional(buckets_[bucket_of(name)].values[way]);
}

std::optional<uint32_t> Ghosts::take(uint64_t name) {
  size_t way = way_of(name);
  if (way == kWays) return std::nullopt;
  auto& [fingerprints, values] = buckets_[bucket_of(name)];
  const uint32_t value = values[way];
  for (; way + 1 < kWays && fingerprints[way + 1] != 0; ++way) {
    fingerprints[way] = fingerprints[way + 1];
    values[way] = values[way + 1];
  }
  fingerprints[way] = 0;
  return value;
}

void Ghosts::add(uint64_t name, uint32_t value) {
  if (bucket_count_ == 0) return;
  Bucket& bucket = buckets_[bucket_of(name)];
  const Bucket old = bucket;
  std::copy_n(old.fingerprints.begin(), kWays - 1, bucket.fingerprints.begin() + 1);
  std::copy_n(old.values.begin(), kWays - 1, bucket.values.begin() + 1);
  bucket.fingerprints[0] = fingerprint_of(name);
  bucket.values[0] = value;
}

}  // namespace ucmd
