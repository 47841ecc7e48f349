#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "client/copier.h"
#include "client/stream_copy.h"

namespace ucmd {

// Copies host tensors. The queue's thread and its helpers take tiles from one list until it is
// empty.
class CpuCopier final : public Copier {
 public:
  CpuCopier(size_t threads, std::string_view instruction_set);
  ~CpuCopier() override;

  void start(size_t slot, const Batch& batch) override;

 private:
  void invite_helpers(size_t wanted);
  void help();
  void copy_tiles();

  size_t max_helpers_;
  CopyTiles streaming_copy_;
  CopyTiles cached_copy_;

  const Batch* batch_ = nullptr;
  std::vector<Segment> cut_;
  std::span<const Segment> tiles_;
  size_t tiles_per_turn_ = 1;
  std::atomic<size_t> next_tile_ = 0;

  std::mutex mutex_;
  std::condition_variable invited_;
  size_t invitations_ = 0;
  bool stopping_ = false;
  std::atomic<uint32_t> helping_ = 0;
  std::vector<std::thread> helpers_;
};

}  // namespace ucmd
