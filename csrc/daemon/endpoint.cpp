#include "daemon/endpoint.h"

#include <algorithm>

namespace ucmd {

Endpoint::Endpoint(Cache& cache, Attachment& client, int rings_descriptor, int doorbell_descriptor)
    : cache_(cache),
      client_(client),
      doorbell_(Descriptor::copy_of(doorbell_descriptor)),
      mapping_(rings_descriptor, sizeof(SharedRings)),
      shared_(*reinterpret_cast<SharedRings*>(mapping_.data())),
      requests_(shared_.requests),
      replies_(shared_.replies) {}

void Endpoint::announce_settings(ArenaSize arena) {
  shared_.arena = arena;
  shared_.has_stores = cache_.has_stores();
  const auto lifetime = std::chrono::ceil<std::chrono::milliseconds>(cache_.holds().lifetime());
  shared_.hold_milliseconds = std::min<int64_t>(lifetime.count(), UINT32_MAX);
}

void Endpoint::serve_one(Time now) {
  try {
    auto message = requests_.pop(message_);
    const auto request = take_header<Request>(message);
    dispatch(request, message, now);
  } catch (const ProtocolError& error) {
    fault_ = error.what();
    hang_up();
  }
}

void Endpoint::serve_backlog(Time now) {
  const uint32_t start = requests_.position();
  const uint32_t backlog = std::min(requests_.waiting(), Ring::kBytes);
  while (has_request() && requests_.position() - start < backlog) serve_one(now);
}

void Endpoint::announce_progress() {
  if (!std::exchange(pending_, false)) return;
  ++shared_.progress;
  futex_wake(shared_.progress);
}

void Endpoint::hang_up() {
  hung_up_ = true;
  shared_.hung_up.store(1);
  futex_wake(shared_.replies.written);
}

void Endpoint::dispatch(const Request& request, std::span<const std::byte> body, Time now) {
  switch (request.op) {
    case Op::kOpen:
      return answer({.id = cache_.open(client_, NamespaceSpec::unpack(body))});
    case Op::kClose:
      return cache_.close(client_, request);
    case Op::kKeys:
      gather_keys(request, array_of<Hash>(body));
      return answer({});
    case Op::kMatch:
    case Op::kLocate:
    case Op::kPrefetch:
    case Op::kPin: {
      auto keys = array_of<Hash>(body);
      if (!(request.flags & kFirstKeys)) keys = gather_keys(request, keys);
      serve_prefix(request, keys, now);
      long_lookup_ = std::vector<Hash>();
      return;
    }
    case Op::kRenew:
      return answer({.count = cache_.holds().renew(request.id, now)});
    case Op::kDropHold:
      return cache_.holds().drop(request.id);
    case Op::kAcquire:
    case Op::kReserve: {
      Hash source;
      const Reply reply =
          cache_.grant(client_, request, array_of<Hash>(body), now, placements_, &source);
      if (reply.verdict == Verdict::kOtherSource) return answer(reply, bytes_of(source));
      return answer(reply, std::as_bytes(std::span(placements_)));
    }
    case Op::kSlices:
      return answer({}, cache_.slices_of(client_, request));
    case Op::kCommit: {
      const Reply reply = cache_.commit(client_, request, now);
      if (!(request.flags & kNoReply)) answer(reply);
      return;
    }
    case Op::kRelease:
      return cache_.release(client_, request.id);
    case Op::kEnd:
      return cache_.end_request(client_, request, now);
  }
  if (!(request.flags & kNoReply)) answer({Verdict::kUnsupported});
}

void Endpoint::serve_prefix(const Request& request, std::span<const Hash> keys, Time now) {
  if (request.op == Op::kMatch) {
    cache_.match(client_, request, keys, now,
                 [&](const Reply& reply, auto usable) { answer(reply, std::as_bytes(usable)); });
  } else if (request.op == Op::kLocate) {
    const auto found =
        cache_.locate(client_, request, keys.first(std::min(keys.size(), kMaxLocatedKeys)));
    answer({}, std::as_bytes(std::span(found)));
  } else if (request.op == Op::kPrefetch) {
    answer(cache_.prefetch(client_, request, keys, now));
  } else {
    answer({.count = cache_.pin(client_, request, keys, now)});
  }
}

std::span<const Hash> Endpoint::gather_keys(const Request& request, std::span<const Hash> part) {
  if (request.flags & kFirstKeys) long_lookup_.clear();
  if (long_lookup_.size() + part.size() > kMaxLookupKeys) throw ProtocolError("too many keys");
  long_lookup_.insert(long_lookup_.end(), part.begin(), part.end());
  return long_lookup_;
}

void Endpoint::answer(const Reply& reply, std::span<const std::byte> body) {
  pending_ |= reply.verdict == Verdict::kPending;
  if (!send(replies_, bytes_of(reply), body)) throw ProtocolError("replies are not being read");
  // A futex, because waking one can never block, whatever the client does to its descriptors.
  if (replies_.reader_is_asleep()) futex_wake(shared_.replies.written);
}

}  // namespace ucmd
