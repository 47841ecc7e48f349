#include "client/channel.h"

#include <sys/eventfd.h>

#include "common/spin.h"

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSpinForReply = 200us;  // Long enough for a sleeping daemon to wake and answer.
constexpr size_t kRoomToEndGrants = 32 << 10;
constexpr size_t kRoomForCalls = 176 << 10;

}  // namespace

Channel::Channel(int rings_descriptor, int doorbell_descriptor, Duration timeout)
    : mapping_(rings_descriptor, sizeof(SharedRings)),
      shared_(*reinterpret_cast<SharedRings*>(mapping_.data())),
      doorbell_(Descriptor::copy_of(doorbell_descriptor)),
      timeout_(timeout),
      requests_(shared_.requests),
      replies_(shared_.replies) {
  mapping_.allocate(rings_descriptor, 0, mapping_.size());
}

void Channel::hang_up() {
  shared_.hung_up.store(1);
  futex_wake(shared_.replies.written);
}

std::unique_lock<std::mutex> Channel::lock(const BeforeSleep& before_sleep) {
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    if (before_sleep) before_sleep();
    lock.lock();
  }
  return lock;
}

Channel::Answer Channel::call(const Request& request, std::span<const std::byte> body,
                              const BeforeSleep& before_sleep) {
  if (hung_up()) throw Unanswered{Fault::kDetached};
  try {
    if (reply_due_) {
      if (replies_.empty()) throw Unanswered{Fault::kTimeout};
      replies_.pop(message_);
      reply_due_ = false;
    }
    if (!push(bytes_of(request), body, kRoomToEndGrants)) throw Unanswered{Fault::kTimeout};
    reply_due_ = true;
    await_reply(before_sleep);
    auto message = replies_.pop(message_);
    reply_due_ = false;
    auto reply = take_header<Reply>(message);
    if (reply.verdict > Verdict::kOtherSource) reply.verdict = Verdict::kEnd;
    return {reply, {message.begin(), message.end()}};
  } catch (const ProtocolError&) {
    hang_up();
    throw Unanswered{Fault::kDetached};
  }
}

bool Channel::post(Request request) {
  request.flags |= kNoReply;
  // If a kDropHold or a kEnd is lost, the hold or the request expires.
  const bool ends_grant = request.op == Op::kCommit || request.op == Op::kRelease;
  // None has a use for the later fields, and without them a stopped daemon's ring holds more.
  const auto header = bytes_of(request).first(offsetof(Request, parent));
  const bool sent = push(header, {}, ends_grant ? 0 : kRoomForCalls);
  if (!sent && ends_grant) hang_up();  // Attaching afresh is then the only way to end the grant.
  return sent;
}

bool Channel::push(std::span<const std::byte> header, std::span<const std::byte> body,
                   size_t spare) {
  if (!send(requests_, header, body, spare)) return false;
  wake_daemon();
  return true;
}

void Channel::wake_daemon() {
  if (requests_.must_wake_reader()) eventfd_write(doorbell_.number(), 1);
}

void Channel::await_reply(const BeforeSleep& before_sleep) {
  const Time start = Clock::now();
  Spin spin(kSpinForReply);
  for (Time now = start; replies_.empty(); now = Clock::now()) {
    if (hung_up()) throw Unanswered{Fault::kDetached, true};
    if (now - start >= timeout_) throw Unanswered{Fault::kTimeout, true};
    if (spin.step()) continue;
    if (before_sleep) before_sleep();
    replies_.announce_sleep(true);
    // A hang-up does not change the word, so a sleep that misses it is kept short.
    futex_wait(shared_.replies.written, replies_.position(),
               std::min<Duration>(start + timeout_ - now, 20ms));
    replies_.announce_sleep(false);
  }
}

}  // namespace ucmd
