#include "client/session.h"

#include <thread>

namespace ucmd {

Session::Session(std::shared_ptr<Mapping> arena, uint32_t page_bytes, int rings_descriptor,
                 int doorbell_descriptor, Duration timeout)
    : page_bytes_(page_bytes),
      channel_(rings_descriptor, doorbell_descriptor, timeout),
      routes_(std::make_shared<Routes>(Routes{std::move(arena), {}})) {}

uint32_t Session::id_of(const NamespaceSpec& space, const BeforeSleep& before_sleep) {
  if (const auto open = open_spaces_.find(space.digest); open != open_spaces_.end()) {
    return open->second;
  }
  const uint32_t id = channel_.call({.op = Op::kOpen}, space.pack(), before_sleep).reply.id;
  return open_spaces_[space.digest] = id;
}

uint64_t Session::layer_wise_limit(const NamespaceSpec& space) const {
  uint64_t pages = 0;
  for (const GroupSpec& group : space.groups) {
    for (const uint32_t bytes : group.shard_bytes) pages += divide_up(bytes, page_bytes_);
  }
  return arena().pages / kClientShare / pages;
}

void Session::open(const NamespaceSpec& space) {
  const auto lock = channel_.lock({});
  id_of(space, {});
}

void Session::close_all_but(const std::unordered_set<Hash, HashHasher>& digests) {
  const auto lock = channel_.try_lock();
  if (!lock) return;
  std::erase_if(open_spaces_, [&](const auto& open) {
    return !digests.contains(open.first) && channel_.post({.op = Op::kClose, .space = open.second});
  });
}

MatchResult Session::match(const NamespaceSpec& space, std::span<const Hash> keys, Request request,
                           const BeforeSleep& before_sleep) {
  const auto lock = channel_.lock(before_sleep);
  const Op op = std::exchange(request.op, Op::kKeys);
  request.space = id_of(space, before_sleep);
  request.flags |= kFirstKeys;
  for (; keys.size() > kMaxMessageKeys; keys = keys.subspan(kMaxMessageKeys)) {
    channel_.call(request, std::as_bytes(keys.first(kMaxMessageKeys)), before_sleep);
    request.flags &= ~kFirstKeys;
  }
  request.op = op;
  auto [reply, usable] = channel_.call(request, std::as_bytes(keys), before_sleep);
  return {reply.present, reply.admitted,    reply.count,
          reply.id,      std::move(usable), reply.verdict == Verdict::kPending};
}

bool Session::poll_stores(const NamespaceSpec& space, std::span<const Hash> keys, uint32_t start,
                          bool afresh, bool for_load, Duration patience,
                          const BeforeSleep& before_sleep) {
  const uint32_t before = sleep_mark();
  const uint16_t flags = kPolling | (afresh ? kAfresh : 0) | (for_load ? 0 : kNoLoad);
  const bool pending =
      match(space, keys, {.op = Op::kMatch, .flags = flags, .start = start}, before_sleep).pending;
  if (pending && patience > Duration::zero()) {
    before_sleep();
    sleep(before, patience);
  }
  return pending;
}

MatchResult Session::prefetch(const NamespaceSpec& space, std::span<const Hash> keys,
                              Duration patience) {
  const uint32_t before = sleep_mark();
  MatchResult result = match(space, keys, {.op = Op::kPrefetch});
  if (result.pending && patience > Duration::zero()) sleep(before, patience);
  return result;
}

void Session::set_registered(uint64_t bytes, uint32_t epoch) {
  if (epoch != registered_epoch_) registered_bytes_ = 0;
  registered_epoch_ = epoch;
  registered_bytes_ = bytes;
}

void Session::interrupt_sleep() {
  channel_.progress() += 1 << 16;  // Above the bits that count progress.
  futex_wake(channel_.progress());
}

bool Session::renew(uint64_t hold) {
  const auto lock = channel_.lock({});
  return channel_.call({.op = Op::kRenew, .id = hold}, {}, {}).reply.count > 0;
}

void Session::drop_hold(uint64_t hold) {
  const auto lock = channel_.lock({});
  channel_.post({.op = Op::kDropHold, .id = hold});
}

void Session::end_request(const NamespaceSpec& space, uint64_t request, uint32_t reply_tokens) {
  const auto lock = channel_.lock({});
  const auto open = open_spaces_.find(space.digest);
  if (open == open_spaces_.end()) return;  // This daemon has not heard of it.
  channel_.post(
      {.op = Op::kEnd, .space = open->second, .id = request, .reply_tokens = reply_tokens});
}

Channel::Answer Session::grant(const NamespaceSpec& space, Request& request,
                               std::span<const Hash> keys) {
  const auto lock = channel_.lock({});
  request.space = id_of(space, {});
  request.id = next_grant_++;
  try {
    return channel_.call(request, std::as_bytes(keys), {});
  } catch (const Unanswered& unanswered) {
    // The ring keeps its order, so a daemon that wakes grants the pages and takes them back.
    if (unanswered.sent) channel_.post({.op = Op::kRelease, .id = request.id});
    throw;
  }
}

std::shared_ptr<const Gather> Session::gather(const NamespaceSpec& space, uint16_t group,
                                              uint16_t shard, const Hash& source) {
  constexpr size_t kMaxGathers = 1024;
  const std::lock_guard gathers_lock(gathers_mutex_);
  const std::array<uint64_t, 6> key{space.digest.low, space.digest.high, group, shard,
                                    source.low,       source.high};
  if (const auto known = gathers_.find(key); known != gathers_.end()) return known->second;
  auto slices_of = [&](const Hash& digest) {
    const auto lock = channel_.lock({});
    return channel_.call({.op = Op::kSlices, .space = id_of(space, {}), .source = digest}, {}, {})
        .body;
  };
  // Its own come from the daemon too, whose record of them is what made the two a family.
  const auto stored = slices_of(source), own = slices_of(space.digest);
  if (stored.empty()) return nullptr;
  if (gathers_.size() == kMaxGathers) gathers_.clear();
  return gathers_[key] = Gather::between(NamespaceSpec::unpack(stored), NamespaceSpec::unpack(own),
                                         group, shard);
}

Reply Session::commit(uint64_t grant) {
  const auto lock = channel_.lock({});
  try {
    return channel_.call({.op = Op::kCommit, .id = grant}, {}, {}).reply;
  } catch (const Unanswered& unanswered) {
    if (!unanswered.sent) channel_.post({.op = Op::kRelease, .id = grant});
    throw;
  }
}

void Session::end_grant(Op op, uint64_t grant) {
  const auto lock = channel_.lock({});
  channel_.post({.op = op, .id = grant});
}

std::shared_ptr<const Routes> Session::routes() const {
  const std::lock_guard lock(routes_mutex_);
  return routes_;
}

void Session::set_pools(std::vector<PoolView> pools) {
  const std::lock_guard lock(replacing_);
  if (routes_) replace_routes(std::make_shared<Routes>(Routes{routes_->arena, std::move(pools)}));
}

void Session::close() {
  channel_.hang_up();
  const std::lock_guard lock(replacing_);
  replace_routes(nullptr);
}

void Session::replace_routes(std::shared_ptr<const Routes> routes) {
  {
    const std::lock_guard lock(routes_mutex_);
    routes_.swap(routes);
  }
  while (routes.use_count() > 1) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

}  // namespace ucmd
