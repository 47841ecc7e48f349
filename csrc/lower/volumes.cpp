#include "lower/volumes.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kJobBytes = 2 << 20;
constexpr size_t kJobEntries = 256;  // Bounds the time that the ring thread spends on one job.
// By direction. More than the mover has threads, so that a thread finds its next job waiting.
constexpr std::array<size_t, 2> kMaxFlights{12, 8};
constexpr Duration kStall = 3s;

uint32_t append_ranges(const Tier& tier, EntryId entry, std::vector<Job::Range>& ranges) {
  const size_t before = ranges.size();
  uint64_t left = round_up(tier.entries()[entry].key.bytes, kLowerPageBytes);
  tier.entries().for_each_extent(entry, [&](Extent extent) {
    const uint64_t bytes = std::min(left, uint64_t{extent.count} * tier.page_bytes());
    ranges.push_back({uint64_t{extent.first} * tier.page_bytes(), bytes});
    left -= bytes;
  });
  return ranges.size() - before;
}

}  // namespace

bool Flight::full() const { return bytes >= kJobBytes || moves.size() >= kJobEntries; }

Volumes::Volumes(const TierOptions& options, Tier& dram)
    : tier_(options), dram_(dram), volumes_(options.volumes.size()) {}

uint64_t& Volumes::checksum(EntryId entry) {
  if (entry >= checksums_.size()) checksums_.resize(entry + size_t{1});
  return checksums_[entry];
}

bool Volumes::writable(size_t volume) const {
  const VolumeStats& stats = volumes_[volume].stats;
  return stats.write_allowance > 0 && readable(volume) && !stats.stalled[kWriting];
}

bool Volumes::can_launch(size_t volume, Direction direction) const {
  return volumes_[volume].flights[direction] < kMaxFlights[direction];
}

void Volumes::add(Flight& flight, const Move& move) {
  dram_.claim(move.dram_block);
  tier_.claim(move.lower_block);
  dram_.lend(move.dram_entry);
  tier_.lend(move.lower_entry);
  flight.bytes += dram_.padded(dram_.entries()[move.dram_entry].key.bytes);
  flight.moves.push_back(move);
}

void Volumes::end(const Move& move) {
  dram_.take_back(move.dram_entry);
  tier_.take_back(move.lower_entry);
  dram_.unclaim(move.dram_block);
  tier_.unclaim(move.lower_block);
}

void Volumes::launch(Flight flight, Time now) {
  if (flight.moves.empty()) return;
  Job job{next_job_++};
  for (const Move& move : flight.moves) {
    job.records.push_back({tier_.entries()[move.lower_entry].key,
                           append_ranges(dram_, move.dram_entry, job.ranges),
                           append_ranges(tier_, move.lower_entry, job.ranges)});
  }
  Volume& volume = volumes_[flight.volume];
  const Direction direction = flight.direction;
  flight.started = now;
  flights_.emplace(job.id, std::move(flight));
  ++volume.flights[direction];
  volume.jobs[direction].push(std::move(job));
  next_watch_ = std::min(next_watch_, now + kStall);
}

Flight Volumes::land(uint64_t job) {
  Flight flight = std::move(flights_.at(job));
  flights_.erase(job);
  Volume& volume = volumes_[flight.volume];
  --volume.flights[flight.direction];
  if (flight.overdue) {
    overdue_bytes_[flight.direction] -= flight.bytes;
    next_watch_ = Time::min();
  }
  return flight;
}

void Volumes::fail(size_t volume) {
  volumes_.at(volume).stats.failed = true;
  unreadable_ |= uint64_t{1} << volume;
}

Time Volumes::watch(Time now) {
  if (now < next_watch_) return next_watch_;
  next_watch_ = Time::max();
  for (Volume& volume : volumes_) volume.stats.stalled = {};
  for (auto& [job, flight] : flights_) {
    if (now < flight.started + kStall) {
      next_watch_ = flight.started + kStall;
      break;
    }
    volumes_[flight.volume].stats.stalled[flight.direction] = true;
    if (!std::exchange(flight.overdue, true)) overdue_bytes_[flight.direction] += flight.bytes;
  }
  unreadable_ = 0;
  for (size_t volume = 0; volume < size(); ++volume) {
    const VolumeStats& stats = volumes_[volume].stats;
    unreadable_ |= uint64_t{stats.failed || stats.stalled[kReading]} << volume;
  }
  return next_watch_;
}

}  // namespace ucmd
