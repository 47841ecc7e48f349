#include "simulator/simulated_cache.h"

#include <numeric>

#include "common/memfd.h"

namespace ucmd {
namespace {

// Holds and grants end with their request, so they need no lifetime.
CacheOptions cache_options(const Trace& trace, const ReplayOptions& options, int table,
                           int drive_table) {
  CacheOptions cache{
      {table, options.pages, options.page_bytes, options.policy, options.history_bytes},
      Duration::zero(),
      {.may_decline = options.may_decline && options.drive_pages == 0}};
  if (options.drive_pages == 0) return cache;
  size_t groups = 1;
  for (const auto& [bytes, shape] : options.shapes) groups = std::max(groups, shape.size());
  const uint64_t entries = trace.unique_blocks() * groups;
  std::vector<uint32_t> volumes;
  for (uint64_t left = options.drive_pages; left > 0; left -= volumes.back()) {
    volumes.push_back(std::min<uint64_t>(left, 1u << 31));
  }
  const uint64_t dram_bytes = uint64_t{options.pages} * options.page_bytes;
  cache.settings.below = {
      TierOptions{drive_table, static_cast<uint32_t>(std::min<uint64_t>(4 * entries, 1u << 31)),
                  kDrivePageBytes, options.policy,
                  options.history_bytes.value_or(default_history_bytes(dram_bytes)), volumes},
      entries};
  return cache;
}

}  // namespace

SimulatedCache::SimulatedCache(const Trace& trace, const ReplayOptions& options)
    : trace_(trace),
      options_(options),
      table_(create_memfd("ucmd-simulated-table")),
      drive_table_(create_memfd("ucmd-simulated-table")),
      cache_(cache_options(trace, options, table_.number(), drive_table_.number())),
      dram_(*cache_.tier(kDram)),
      client_(cache_.attach(0)) {
  if (Tiering* tiering = cache_.tiering()) {
    for (const BackendId drive : tiering->at.backends.drives()) {
      tiering->set_service(drive, true, true, false);
    }
  }
}

const std::vector<GroupSpec>& SimulatedCache::open(uint32_t block_bytes) {
  const auto [space, is_new] = spaces_.try_emplace(block_bytes);
  if (is_new) {
    space->second = cache_.open(client_, {{block_bytes, 1}, options_.groups_of(block_bytes), ""});
  }
  return client_.spaces[space_ = space->second]->spec.groups;
}

size_t SimulatedCache::serve(const Trace::Request& request, size_t start) {
  keys_.clear();
  for (const BlockId block : trace_.blocks_of(request)) keys_.push_back({block, 1});
  const auto& groups = open(request.block_bytes);
  now_ = Time(request.time);
  Request message{.op = Op::kMatch,
                  .space = space_,
                  .id = ++served_,
                  .start = static_cast<uint32_t>(start),
                  .limit = static_cast<uint32_t>(request.loadable_blocks()),
                  .reply_tokens = request.reply_tokens};
  request.task.copy(message.task.data(), message.task.size());
  Reply found;
  cache_.match(client_, message, std::span(keys_).first(request.prompt_blocks()), now_,
               [&](const Reply& reply, auto) { found = reply; });
  const size_t hit = start + found.count;
  // Without drives a load changes nothing that the lookup has not.
  for (uint16_t group = 0; cache_.drives() && group < groups.size(); ++group) {
    transfer(Op::kAcquire, group, start + window_start(groups[group], found.count), hit, request);
  }
  cache_.holds().drop(found.id);
  keys_.resize(std::min<size_t>(keys_.size(), found.admitted));
  for (uint16_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window == 0) transfer(Op::kReserve, group, 0, keys_.size(), request);
  }
  for (uint16_t group = 0; group < groups.size(); ++group) {
    if (groups[group].window == 0) continue;
    const std::vector<bool> kept = kept_windows(request, found, hit, groups[group].window);
    for (size_t begin = 0, end; begin < kept.size(); begin = end + 1) {
      end = std::find(kept.begin() + begin, kept.end(), false) - kept.begin();
      transfer(Op::kReserve, group, begin, end, request);
    }
  }
  cache_.end_request(client_, message, now_);
  if (cache_.drives()) {
    run_jobs();
    cache_.expire(now_ + std::chrono::minutes(1));  // Whatever was waiting for this request.
  }
  return hit;
}

// As engine_shims/vllm/saver.py chooses them: only where a later hit is likely to end.
std::vector<bool> SimulatedCache::kept_windows(const Trace::Request& request, const Reply& found,
                                               size_t hit, size_t window) const {
  const size_t last = request.loadable_blocks();
  std::vector<size_t> ends{hit, found.present, last, request.prompt_blocks()};
  for (size_t back = 1; back <= last; back *= 2) ends.push_back(last - back);
  const bool is_state = window == 1;  // None is kept of a reply.
  ends.push_back(is_state ? std::min(keys_.size(), request.prompt_blocks()) : keys_.size());
  std::vector<bool> kept(keys_.size());
  for (const size_t end : ends) {
    const size_t begin = std::max(end - std::min(window, end), hit - std::min(window, hit));
    for (size_t at = begin; at < std::min(end, kept.size()); ++at) kept[at] = true;
  }
  return kept;
}

void SimulatedCache::transfer(Op op, uint16_t group, size_t begin, size_t end,
                              const Trace::Request& request) {
  if (begin >= end) return;
  const bool whole = op == Op::kReserve && keys_.size() == request.count;
  Request message{.op = op,
                  .space = space_,
                  .group = group,
                  .max_dram_bytes = UINT32_MAX,
                  .last_key = op == Op::kReserve ? keys_.back() : keys_[end - 1],
                  .transfer_keys = static_cast<uint32_t>(op == Op::kReserve ? keys_.size() : end),
                  .decoded_keys = whole ? request.decoded_blocks : 0};
  request.task.copy(message.task.data(), message.task.size());
  while (begin < end) {
    message.flags = (begin > 0 ? kHasParent : 0) | (cache_.drives() ? kDurable : 0);
    message.parent = begin > 0 ? keys_[begin - 1] : Hash{};
    message.first_position = begin;
    const auto keys = std::span(keys_).subspan(begin, std::min(end - begin, kMaxGrantBlocks));
    const Reply reply = cache_.grant(client_, message, keys, now_, placements_);
    if (reply.count > 0) cache_.commit(client_, message, now_);
    begin += reply.count;
    const bool progressed = run_jobs() || reply.count > 0;
    if (!progressed || reply.verdict == Verdict::kEnd) return;
  }
}

// Returns whether there were any.
bool SimulatedCache::run_jobs() {
  Tiering* tiering = cache_.tiering();
  bool any = false;
  for (bool more = tiering != nullptr; more;) {
    more = tiering->advance(now_) <= now_;
    for (const BackendId drive : tiering->at.backends.drives()) {
      while (const auto job = tiering->at.backends[drive].jobs.pop(Duration::zero())) {
        Outcome outcome;
        for (const EntryKey& key : job->entries) outcome.results.push_back(key.bytes);
        tiering->finish(job->id, std::move(outcome), now_);
        any = more = true;
      }
      cache_.drives()->catalog.drop_changes(drive);
    }
  }
  return any;
}

}  // namespace ucmd
