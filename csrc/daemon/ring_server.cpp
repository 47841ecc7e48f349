#include "daemon/ring_server.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

// Waking from sleep costs tens of microseconds, so a busy client finds the thread awake.
constexpr Duration kSpin = 100us;

}  // namespace

template <typename Work>
auto RingServer::run(Work work) {
  auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
  auto result = task->get_future();
  {
    const std::lock_guard lock(mutex_);
    commands_.push_back([task] { (*task)(); });
    has_commands_ = true;
  }
  eventfd_write(command_bell_.number(), 1);
  return result.get();
}

RingServer::RingServer(const CacheOptions& options)
    : cache_(options),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      command_bell_(eventfd(0, EFD_CLOEXEC)) {
  watch(command_bell_.number());
  thread_ = std::thread([this] { loop(); });
  pthread_setname_np(thread_.native_handle(), "ucmd-rings");
}

RingServer::~RingServer() {
  run([&] { stopping_ = true; });
  thread_.join();
}

AttachmentId RingServer::attach(int rings_descriptor, int doorbell_descriptor) {
  return run([&] {
    const AttachmentId id = next_id_++;
    try {
      const auto [added, is_new] = endpoints_.try_emplace(id, cache_, cache_.attach(id),
                                                          rings_descriptor, doorbell_descriptor);
      watch(added->second.doorbell());
    } catch (...) {
      endpoints_.erase(id);
      cache_.detach(id);
      throw;
    }
    return id;
  });
}

bool RingServer::hang_up(AttachmentId id) {
  return run([&] {
    Endpoint& endpoint = endpoints_.at(id);
    endpoint.hang_up();
    // The client shares the doorbell, so closing ours would not take it off the list.
    epoll_ctl(epoll_.number(), EPOLL_CTL_DEL, endpoint.doorbell(), nullptr);
    return !cache_.attachments().at(id).grants.empty();
  });
}

void RingServer::detach(AttachmentId id) {
  hang_up(id);
  run([&] {
    endpoints_.erase(id);
    cache_.detach(id);
  });
}

void RingServer::add_pool(Place place, const TierOptions& options) {
  run([&] { cache_.add_pool(place, options); });
}

void RingServer::disable_pool(Place place) {
  run([&] { cache_.disable_pool(place); });
}

ServerStats RingServer::stats() {
  return run([&] {
    ServerStats stats{{}, {}, cache_.namespaces().list(), cache_.traffic(), cache_.holds().size()};
    for (Place place = 0; place < kMaxPlaces; ++place) {
      if (const Tier* tier = cache_.tier(place)) stats.tiers[place] = tier->stats();
    }
    for (const auto& [id, client] : cache_.attachments()) {
      stats.clients[id] = {client.traffic, client.pinned_bytes(kDram), client.grants.size()};
    }
    return stats;
  });
}

Recorder::Batch RingServer::drain_recorder(bool keep_recording) {
  return run([&] { return cache_.recorder().drain(keep_recording); });
}

std::vector<std::pair<AttachmentId, std::string>> RingServer::take_faults() {
  const std::lock_guard lock(mutex_);
  return std::exchange(faults_, {});
}

void RingServer::loop() {
  Time last_request;
  while (!stopping_) {
    const Time now = Clock::now();
    const Time next_expiry = cache_.expire(now);
    const bool served = serve_rings(now);
    if (has_commands_) {
      run_commands();
    } else if (served) {
      last_request = Clock::now();
    } else if (now - last_request < kSpin) {
      spin_step();
    } else {
      sleep_until(next_expiry);
    }
  }
}

// One request from each client in turn, so that none can crowd out the others.
bool RingServer::serve_rings(Time now) {
  bool served = false;
  for (auto& [id, endpoint] : endpoints_) {
    if (!endpoint.has_request()) continue;
    endpoint.serve_one(now);
    served = true;
    if (!endpoint.fault().empty()) {
      const std::lock_guard lock(mutex_);
      faults_.emplace_back(id, endpoint.fault());
    }
  }
  return served;
}

void RingServer::run_commands() {
  std::unique_lock lock(mutex_);
  const auto commands = std::exchange(commands_, {});
  has_commands_ = false;
  lock.unlock();
  for (const auto& command : commands) command();
}

void RingServer::sleep_until(Time deadline) {
  for (auto& [id, endpoint] : endpoints_) endpoint.announce_sleep(true);
  if (std::ranges::none_of(endpoints_, [](auto& each) { return each.second.has_request(); })) {
    const auto wait = std::clamp<Duration>(deadline - Clock::now(), 0s, 1h);
    epoll_event events[64];
    epoll_wait(epoll_.number(), events, std::size(events),
               std::chrono::ceil<std::chrono::milliseconds>(wait).count());
  }
  for (auto& [id, endpoint] : endpoints_) endpoint.announce_sleep(false);
}

// Edge-triggered, so a doorbell is never read, and no client can make that read block.
void RingServer::watch(int descriptor) {
  epoll_event event{.events = EPOLLIN | EPOLLET, .data = {}};
  if (epoll_ctl(epoll_.number(), EPOLL_CTL_ADD, descriptor, &event) != 0) throw_errno("epoll_ctl");
}

}  // namespace ucmd
