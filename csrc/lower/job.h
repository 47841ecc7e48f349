#pragma once

#include <optional>

#include "cache/entry_table.h"
#include "common/blocking_queue.h"

namespace ucmd {

enum Direction : size_t { kReading, kWriting };

// Entries for one of the mover's threads to copy between the arena and one volume. Their pages on
// both sides are the thread's until it reports back, however long that takes.
struct Job {
  struct Range {
    uint64_t offset;
    uint64_t bytes;
  };
  struct Record {
    EntryKey key;
    uint32_t arena_ranges;
    uint32_t volume_ranges;
  };

  uint64_t id;
  std::vector<Record> records{};
  std::vector<Range> ranges{};  // For each record: those in the arena, then those in the volume.
};

// For each record, the checksum of what was copied, or nothing if it was not.
using Checksums = std::vector<std::optional<uint64_t>>;

// What a thread reports of a job.
struct Outcome {
  Checksums checksums;
  std::vector<uint32_t> pages;  // For each record of a write that compressed: how many it used.
};

// The only part of a lower tier that the mover's threads touch.
using JobQueue = BlockingQueue<Job>;

}  // namespace ucmd
