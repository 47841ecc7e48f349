#include "client/pipeline.h"

#include <thread>

namespace ucmd {
namespace {

using namespace std::chrono_literals;

constexpr size_t kReadAheadBytes = 128 << 20;
constexpr size_t kMaxBatchPieces = 1 << 14;  // So that their list stays in the core's own cache.
constexpr int kSourcesTried = 4;  // A block changes its source only if it is evicted meanwhile.
// In timeouts: how long a parked transfer waits for any progress of the lower tiers. By default
// that outwaits the 3 s after which the daemon names a drive as stalled.
constexpr int kPatience = 4;
// And how long a load waits for a block of its own, while the tiers are busy with others.
constexpr int kLoadPatience = 60;
// A parked transfer rests for this fraction of its wait so far, so many of them cost little.
constexpr int kRestFraction = 8;
constexpr Duration kLongestRest = 100ms;
constexpr Duration kRetryUnannounced = 5ms;  // Room in DRAM is not announced.

// A load fills its home pool from the tensors, which is right only if each key has its own block.
bool overwrites_itself(const Transfer::Order& order) {
  return !order.storing && std::ranges::any_of(order.block_ids, [](std::vector<uint32_t> ids) {
    std::erase(ids, kNoBlock);
    std::ranges::sort(ids);
    return std::ranges::adjacent_find(ids) != ids.end();
  });
}

}  // namespace

Pipeline::Pipeline(std::shared_ptr<Transfer> transfer, Copier& copier)
    : transfer_(std::move(transfer)),
      shared_order_(std::make_shared<Transfer::Order>(transfer_->take_order())),
      order_(*shared_order_),
      copier_(copier),
      session_(*order_.session),
      hold_(order_.storing ? nullptr : std::make_shared<LoadHold>(shared_order_)),
      request_{.op = order_.storing ? Op::kReserve : Op::kAcquire,
               .shard = order_.binding->shard,
               .max_dram_bytes = copier.batch_bytes(),
               .last_key = order_.keys.empty() ? Hash{} : order_.keys.back(),
               .transfer_keys = static_cast<uint32_t>(order_.keys.size()),
               .decoded_keys = order_.decoded,
               .task = order_.task,
               .salt = order_.salt} {
  batch_.storing = order_.storing;
  batch_.gate = order_.gate;
  batch_.page_bytes = session_.page_bytes();
}

size_t Pipeline::stored() const {
  return order_.block_ids.size() == 1 ? in_place_ : ranges_ ? ranges_->stored() : 0;
}

Time Pipeline::due() const {
  if (!parked_at_ || transfer_->cancelled()) return {};
  const Duration rest = std::min((*parked_at_ - last_batch_) / kRestFraction, kLongestRest);
  const bool announced = session_.progress() != progress_;
  return *parked_at_ + (announced ? rest : std::max(rest, kRetryUnannounced));
}

void Pipeline::follow(const Routes& routes) {
  places_ = {};
  places_[kDram] = {reinterpret_cast<Address>(routes.arena->data()), routes.arena->size()};
  batch_.arena = places_[kDram].first;
  request_.readable_pools = 0;
  request_.home_pool = kDram;
  for (const PoolView& pool : routes.pools) {
    if (pool.device != copier_.device()) continue;
    places_.at(pool.place) = {pool.address, pool.bytes};
    request_.readable_pools |= 1u << pool.place;
    if (!pool.home) continue;
    if (!overwrites_itself_) overwrites_itself_ = overwrites_itself(order_);
    if (!*overwrites_itself_) request_.home_pool = pool.place;
  }
}

bool Pipeline::attempt(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Unanswered& unanswered) {
    if (result_.fault == Fault::kNone) result_.fault = unanswered.fault;
  } catch (const std::exception& error) {
    result_.fault = Fault::kCopy;
    result_.detail = error.what();
  }
  return false;
}

Pipeline::Turn Pipeline::advance(const GiveWay& give_way) {
  Turn turn = kEnded;
  parked_at_.reset();
  launched_before_turn_ = launched_;
  attempt([&] {
    if (transfer_->done()) return;
    if (!ranges_ && !copier_.passed(order_.gate)) {
      turn = kPaused;
      return;
    }
    const auto routes = session_.routes();
    if (routes) {
      follow(*routes);
    } else {
      result_.fault = Fault::kDetached;  // Each range then ends where it is.
    }
    if (!ranges_) {
      if (!routes) return;
      const bool windows = hold_ && order_.binding->space->windowed();
      const uint64_t arena_bytes = uint64_t{session_.arena().pages} * session_.page_bytes();
      ranges_.emplace(order_, windows ? hold_->take() : order_.keys.size(), arena_bytes);
      last_batch_ = last_progress_ = Clock::now();
    }
    while (true) {
      if (!range_) {
        if (!(range_ = ranges_->next())) break;
        next_ = in_place_ = range_->begin;
      }
      if ((turn = copy(give_way)) != kEnded) return;
      if (in_place_ < range_->end) ranges_->fell_short(in_place_);
      range_.reset();
    }
    result_.count = ranges_->count();
  });
  return turn;
}

Transfer::Result Pipeline::end() {
  if (hold_) hold_->end();
  copier_.retire(order_.gate);
  return std::move(result_);
}

Pipeline::Turn Pipeline::copy(const GiveWay& give_way) {
  const Time start = Clock::now();
  for (bool more = true;;) {
    more = more && next_ < range_->end && !transfer_->cancelled() && result_.fault == Fault::kNone;
    const bool giving_way = more && give_way && launched_ > launched_before_turn_ && give_way();
    Verdict verdict = Verdict::kEnd;
    const uint16_t progress = session_.progress();
    if (more && !giving_way && flights_.size() < copier_.slots()) {
      const size_t before = next_;
      attempt([&] { verdict = launch(range_->group, range_->end); });
      more = verdict != Verdict::kEnd && verdict != Verdict::kUnsupported;
      reading_ahead_ |= verdict == Verdict::kPending && !order_.storing;
      if (hold_) hold_->stage = reading_ahead_ ? LoadHold::kWaiting : LoadHold::kCopying;
      if (next_ > before) continue;
    }
    if (!flights_.empty()) {
      more = land() && more;
      last_batch_ = last_progress_ = Clock::now();
    } else if (!more) {
      return kEnded;
    } else if (giving_way) {
      return kPaused;
    } else if (verdict == Verdict::kPending) {
      if (park(progress)) return kParked;
      result_.fault = Fault::kTimeout;
    } else if (Clock::now() - std::max(start, last_batch_) > session_.timeout()) {
      result_.fault = Fault::kTimeout;
    } else {
      // This client's other queues have its whole share of the arena.
      std::this_thread::sleep_for(50us);
    }
  }
}

bool Pipeline::park(uint16_t progress) {
  const Time now = Clock::now();
  parked_at_ = now;
  if (std::exchange(progress_, progress) != progress) last_progress_ = now;
  return (now - last_progress_) / kPatience <= session_.timeout() &&
         (order_.storing || (now - last_batch_) / kLoadPatience <= session_.timeout());
}

Verdict Pipeline::launch(uint16_t group, size_t end) {
  const Layout& layout = *order_.binding->layouts[group];
  // The daemon promotes the keys that come after those that it grants.
  const size_t bytes = request_.max_dram_bytes + (reading_ahead_ ? kReadAheadBytes : 0);
  size_t wanted = std::max<size_t>(bytes / layout.block_bytes(), 1);
  // A pool can give more at once than DRAM, but the daemon searches for every key that is sent. So
  // after the first grant, a load asks for only twice what it last got.
  if (!order_.storing && request_.readable_pools != 0) {
    wanted = launched_ == 0 ? kMaxGrantBlocks : std::max(wanted, 2 * last_granted_);
  }
  const Channel::Answer answer = ask(group, std::min(wanted, end - next_));
  const Reply& reply = answer.reply;
  if (reply.count == 0) return reply.verdict;
  if (!transfer_->begin_copy()) {
    session_.end_grant(Op::kRelease, request_.id);
    return Verdict::kEnd;
  }

  const Flight flight{request_.id, launched_++ % copier_.slots(), next_, reply.count};
  try {
    begin_batch(group);
    place(group, answer, granted_);
    granted_.append_segments(0, layout.block_bytes(), batch_.dram);
    copier_.start(flight.slot, batch_);
  } catch (...) {
    session_.end_grant(Op::kRelease, flight.grant);
    throw;
  }
  flights_.push_back(flight);
  next_ += last_granted_ = flight.count;
  return reply.verdict;
}

bool Pipeline::choose_source(uint16_t group, const Hash& source) {
  const Binding& binding = *order_.binding;
  auto gather = source == binding.space->digest
                    ? Gather::of_own_entry(binding.layouts[group]->block_bytes())
                    : session_.gather(*binding.space, group, binding.shard, source);
  if (!gather) return false;
  gather_ = std::move(gather);
  request_.source = gather_->source;
  request_.source_shards = gather_->shards;
  return true;
}

Channel::Answer Pipeline::ask(uint16_t group, size_t wanted) {
  if (!gather_ || request_.group != group) choose_source(group, order_.binding->space->digest);
  const std::optional<Hash> parent = next_ > 0 ? order_.keys[next_ - 1] : order_.parent;
  request_.group = group;
  request_.first_position = next_;
  request_.flags = (parent ? kHasParent : 0) | (order_.durable ? kDurable : 0) |
                   (order_.essential ? kEssential : 0) | (order_.handoff ? kHandoff : 0) |
                   (flights_.empty() ? 0 : kFollowsGrant);
  request_.parent = parent.value_or(Hash{});
  for (int tried = 0; tried < kSourcesTried; ++tried) {
    const size_t most =
        kept_routes_ ? SIZE_MAX : divide_up(kMaxBatchPieces, gather_->pieces.size());
    const auto keys =
        std::span(order_.keys).subspan(next_, std::min({wanted, most, kMaxGrantBlocks}));
    Channel::Answer answer = session_.grant(*order_.binding->space, request_, keys);
    if (answer.reply.count > keys.size()) {
      session_.end_grant(Op::kRelease, request_.id);
      throw ProtocolError("the daemon granted too many blocks");
    }
    if (answer.reply.verdict != Verdict::kOtherSource) return answer;
    std::span<const std::byte> body = answer.body;
    if (!choose_source(group, take<Hash>(body))) break;
  }
  return {{Verdict::kEnd}, {}};
}

void Pipeline::begin_batch(uint16_t group) {
  batch_.group = group;
  batch_.layout = order_.binding->layouts[group].get();
  batch_.registered_bytes = session_.registered_bytes();
  batch_.dram.clear();
  batch_.pool_reads.clear();
  batch_.pool_writes.clear();
}

void Pipeline::place(uint16_t group, const Channel::Answer& answer, GrantedBlocks& blocks) {
  blocks.reset(gather_);
  const uint32_t block_bytes = order_.binding->layouts[group]->block_bytes();
  uint32_t offset = 0;  // Within a pool's entry, which is always the shard's own.
  for (const Placement& each : array_of<Placement>(answer.body)) {
    const auto [start, size] = places_.at(each.place);
    const uint64_t first_byte = uint64_t{each.first_page} * batch_.page_bytes;
    const uint64_t extent_bytes = uint64_t{each.pages} * batch_.page_bytes;
    if (each.position >= answer.reply.count || first_byte + extent_bytes > size) {
      throw ProtocolError("the daemon granted pages that are out of range");
    }
    const uint32_t block_id = order_.block_ids[group][next_ + each.position];
    if (each.place == kDram) {
      blocks.add(block_id, start + first_byte, extent_bytes);
      continue;
    }
    const uint32_t bytes = std::min<uint64_t>(extent_bytes, block_bytes - offset);
    (each.writing ? batch_.pool_writes : batch_.pool_reads)
        .push_back({start + first_byte, block_id, offset, bytes});
    offset = offset + bytes < block_bytes ? offset + bytes : 0;
  }
}

bool Pipeline::land() {
  const Flight flight = flights_.front();
  flights_.pop_front();
  // Blocks behind a gap would not be leading blocks.
  if (!attempt([&] { copier_.finish(flight.slot); }) || flight.begin != in_place_) {
    session_.end_grant(Op::kRelease, flight.grant);
  } else if (order_.storing) {
    report_idle();  // A caller that wants its blocks back need not wait for the daemon.
    attempt([&] {
      const Reply reply = session_.commit(flight.grant);
      in_place_ += reply.count;
      transfer_->count_added(reply.present);
    });
  } else {
    // The pages were pinned throughout, so the bytes are right whatever became of the daemon.
    session_.end_grant(Op::kCommit, flight.grant);
    in_place_ += flight.count;
  }
  report_idle();
  return in_place_ == flight.begin + flight.count;
}

// With several groups, or with windows, what one copy reaches is not yet in place.
void Pipeline::report_idle() {
  const NamespaceSpec& space = *order_.binding->space;
  const bool plain = space.groups.size() == 1 && !space.windowed();
  if (flights_.empty()) transfer_->go_idle(plain ? in_place_ : 0);
}

}  // namespace ucmd
