#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "cache/entry_table.h"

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

// The only part of a lower tier that the mover's threads touch.
class JobQueue {
 public:
  void push(Job job) {
    {
      const std::lock_guard lock(mutex_);
      jobs_.push_back(std::move(job));
    }
    filled_.notify_one();
  }

  Job pop() {
    std::unique_lock lock(mutex_);
    filled_.wait(lock, [&] { return !jobs_.empty(); });
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

 private:
  std::mutex mutex_;
  std::condition_variable filled_;
  std::deque<Job> jobs_;
};

}  // namespace ucmd
