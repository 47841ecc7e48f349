#include "tiering/backends.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

// By kind. More than a worker has threads, so that a thread finds its next job waiting.
constexpr std::array<size_t, kJobKinds> kMaxRunningJobs{512, 1, 12, 8};
constexpr size_t kMaxJobEntries = 256;  // Bounds the time that the ring thread spends on one job.
constexpr uint64_t kLeastJobBytes = 256 << 10, kFirstJobBytes = 1 << 20;
constexpr uint64_t kMostDriveJobBytes = 4 << 20, kMostStoreJobBytes = 8 << 20;

}  // namespace

void Backends::set_present(BackendId id, bool present) {
  Backend& backend = backends_[id];
  if (std::exchange(backend.present, present) == present) return;
  std::vector<BackendId>& ids = is_drive(id) ? drives_ : stores_;
  if (!present) return void(std::erase(ids, id));
  ids.push_back(id);
  if (std::ranges::count(ever_present_, id) == 0) ever_present_.push_back(id);
  backend.counts = {};
  backend.write_allowance = UINT64_MAX;
  backend.job_bytes.fill(kFirstJobBytes);
}

uint64_t Backends::most_running_bytes(JobKind kind) const {
  const size_t count = std::max<size_t>(drives_.size() + stores_.size(), 1);
  return dram_.capacity_bytes() / (kind == JobKind::kRead ? 4 : 8) / count;
}

bool Backends::can_launch(BackendId id, JobKind kind) const {
  const Backend& backend = backends_[id];
  const size_t at = static_cast<size_t>(kind);
  const bool sends = kind == JobKind::kWrite || kind == JobKind::kTouch;
  return (sends ? backend.writable() : backend.readable) &&
         backend.running[at] < kMaxRunningJobs[at] &&
         backend.running_bytes[at] < most_running_bytes(kind);
}

bool Backends::is_full(const RunningJob& job) const {
  const uint64_t most_bytes = backends_[job.backend].job_bytes[static_cast<size_t>(job.kind)];
  return job.moves.size() >= kMaxJobEntries ||
         job.bytes >= std::min(most_bytes, most_running_bytes(job.kind) / 2);
}

void Backends::launch(RunningJob running, Job job, Time now) {
  if (job.entries.empty()) return;
  Backend& backend = backends_[running.backend];
  const size_t at = static_cast<size_t>(running.kind);
  ++backend.running[at];
  backend.running_bytes[at] += running.bytes;
  running.started = now;
  job.id = next_job_++;
  job.kind = running.kind;
  running_.emplace(job.id, std::move(running));
  backend.jobs.push(std::move(job));
}

std::optional<RunningJob> Backends::land(uint64_t id, Time now) {
  auto found = running_.extract(id);
  if (!found) return std::nullopt;
  RunningJob& job = found.mapped();
  Backend& backend = backends_[job.backend];
  const size_t at = static_cast<size_t>(job.kind);
  --backend.running[at];
  backend.running_bytes[at] -= job.bytes;
  // Large jobs cost the least, but on a slow backend they would delay a prefix's head, and the
  // silence would look like a hang.
  uint64_t& size = backend.job_bytes[at];
  const uint64_t most = is_drive(job.backend) ? kMostDriveJobBytes : kMostStoreJobBytes;
  if (now - job.started > 800ms) size = std::max(size / 2, kLeastJobBytes);
  if (now - job.started < 400ms && job.bytes >= size) size = std::min(size * 2, most);
  return std::move(job);
}

}  // namespace ucmd
