#pragma once

#include <array>
#include <future>
#include <optional>

#include "cache/block_index.h"

namespace ucmd {

// Remembers 32 bits about each of many blocks that are not resident, in 8 bytes apiece.
//
// It never grows past its cap: a full bucket forgets its oldest ghost. It keeps fingerprints, not
// hashes, so on rare occasions it takes one block for another, which can cost only a poor eviction.
class Ghosts {
 public:
  explicit Ghosts(uint64_t max_bytes) : max_buckets_(max_bytes / sizeof(Bucket)) {}
  Ghosts(const Ghosts&) = delete;

  static uint64_t name_of(GroupId group, const Hash& hash) { return scramble(hash, ~group); }
  static uint64_t name_of(const Block& block) { return name_of(block.group, block.hash); }

  void set_cap(uint64_t max_bytes) { max_buckets_ = max_bytes / sizeof(Bucket); }
  uint64_t slots() const { return bucket_count_ * kWays; }
  uint64_t bytes() const { return bucket_count_ * sizeof(Bucket); }
  // Starts afresh with a larger table if this one has under half as many slots as are wanted.
  // The ring thread gets a large one only at a later call, once another thread has backed it.
  void reserve(uint64_t wanted);
  // Backs the whole table now. Random keys would otherwise make one request pay for all of it.
  void back() { back_private(buckets_, bytes()); }

  void prefetch(uint64_t name) const { __builtin_prefetch(buckets_ + bucket_of(name)); }
  std::optional<uint32_t> find(uint64_t name) const;
  std::optional<uint32_t> take(uint64_t name);
  // The name must not be there.
  void add(uint64_t name, uint32_t value);

 private:
  static constexpr size_t kWays = 8;
  struct Bucket {  // One cache line, newest first. An empty slot has the fingerprint 0.
    std::array<uint32_t, kWays> fingerprints;
    std::array<uint32_t, kWays> values;
  };

  static uint32_t fingerprint_of(uint64_t name) { return static_cast<uint32_t>(name) | 1; }
  size_t bucket_of(uint64_t name) const { return (name >> 32) * bucket_count_ >> 32; }
  size_t way_of(uint64_t name) const;
  // Its memory is a mapping even if it is small, so that each bucket is one cache line.
  struct Unmap {
    size_t bytes;
    void operator()(Bucket* buckets) const { unmap_private(buckets, bytes); }
  };
  using Table = std::unique_ptr<Bucket, Unmap>;
  void switch_to(Table table);

  uint64_t max_buckets_;
  uint64_t bucket_count_ = 0;
  Bucket* buckets_ = nullptr;
  Table table_{nullptr, Unmap{0}};
  std::future<Table> coming_;
};

}  // namespace ucmd
