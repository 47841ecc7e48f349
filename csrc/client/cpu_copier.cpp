#include "client/cpu_copier.h"

#include <pthread.h>

#include <system_error>

#include "common/spin.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kTileBytes = 256 << 10;
constexpr uint64_t kMaxTurnBytes = 2 << 20;
constexpr uint64_t kBytesPerThread = 1 << 20;  // Less is done before a helper would have woken.
constexpr uint32_t kMinStreamedRunBytes = 128;

}  // namespace

CpuCopier::CpuCopier(size_t threads, std::string_view instruction_set)
    : max_helpers_(std::max<size_t>(threads, 1) - 1),
      streaming_copy_(tile_copier(instruction_set)),
      cached_copy_(tile_copier("memcpy")) {}

CpuCopier::~CpuCopier() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  invited_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void CpuCopier::start(size_t, const Batch& batch) {
  uint64_t bytes = 0;
  uint32_t longest = 0;
  for (const Segment& segment : batch.dram) {
    bytes += segment.bytes;
    longest = std::max(longest, segment.bytes);
  }
  if (bytes == 0) return;
  batch_ = &batch;
  if (longest > kTileBytes) cut_into_tiles(batch.dram, kTileBytes, cut_);
  tiles_ = longest > kTileBytes ? std::as_const(cut_) : batch.dram;
  const uint64_t turn_bytes = copies_in_stripes(*batch.layout, batch.storing)
                                  ? std::clamp<uint64_t>(bytes / 16, kTileBytes, kMaxTurnBytes)
                                  : kTileBytes;
  tiles_per_turn_ = turn_bytes / (bytes / tiles_.size());
  next_tile_ = 0;

  invite_helpers(std::min<size_t>(max_helpers_, (bytes - 1) / kBytesPerThread));
  copy_tiles();
  {
    const std::lock_guard lock(mutex_);
    invitations_ = 0;
  }
  // A helper has at most one turn left, unless it has lost its core.
  Spin spin(100us);
  while (const uint32_t helping = helping_.load()) {
    if (!spin.step()) futex_wait(helping_, helping, 1s);
  }
}

void CpuCopier::invite_helpers(size_t wanted) {
  try {
    while (helpers_.size() < wanted) {
      helpers_.emplace_back([this] { help(); });
      pthread_setname_np(helpers_.back().native_handle(), "ucmd-copy");
    }
  } catch (const std::system_error&) {
    max_helpers_ = helpers_.size();  // The process is at its thread limit.
  }
  {
    const std::lock_guard lock(mutex_);
    invitations_ = wanted;
  }
  for (size_t i = 0; i < wanted; ++i) invited_.notify_one();
}

void CpuCopier::help() {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      invited_.wait(lock, [&] { return stopping_ || invitations_ > 0; });
      if (stopping_) return;
      --invitations_;
      ++helping_;
    }
    copy_tiles();
    if (--helping_ == 0) futex_wake(helping_);
  }
}

void CpuCopier::copy_tiles() {
  const Layout& layout = *batch_->layout;
  const bool streamed = layout.block_bytes() / layout.runs().size() >= kMinStreamedRunBytes;
  const CopyTiles copy = streamed ? streaming_copy_ : cached_copy_;
  for (size_t first; (first = next_tile_.fetch_add(tiles_per_turn_)) < tiles_.size();) {
    const size_t count = std::min(tiles_per_turn_, tiles_.size() - first);
    copy(layout, tiles_.subspan(first, count), batch_->storing);
  }
}

}  // namespace ucmd
