// The part of Pipeline that loads layer by layer.

#include "client/pipeline.h"

namespace ucmd {

bool Pipeline::begin_layers() {
  bool granted = false;
  if (copier_.copies_layers() && (kept_routes_ = session_.routes())) {
    follow(*kept_routes_);
    // A pool's memory may go with the daemon, while the arena stays mapped.
    request_.readable_pools = 0;
    request_.home_pool = kDram;
    request_.max_dram_bytes = UINT32_MAX;
    attempt([&] { granted = take_all_grants(); });
    request_.max_dram_bytes = copier_.batch_bytes();
  }
  if (!granted || !transfer_->begin_copy()) {
    end_layers(Op::kRelease);
    return false;
  }
  hold_->end();
  batch_.layer_wise = true;
  uncopied_ = order_.binding->layers;
  transfer_->begin_layers(order_.keys.size());
  return true;
}

bool Pipeline::take_all_grants() {
  const size_t count = order_.keys.size();
  if (order_.binding->space->windowed() && hold_->take() < count) return false;
  GroupRanges ranges(order_, count, 0);
  while (const auto range = ranges.next()) {
    for (next_ = range->begin; next_ < range->end;) {
      const Channel::Answer answer = ask(range->group, range->end - next_);
      if (answer.reply.count == 0) return false;
      kept_grants_.push_back({request_.id, range->group, {}});
      place(range->group, answer, kept_grants_.back().blocks);
      next_ += answer.reply.count;
    }
  }
  return ranges.count() == count;
}

uint32_t Pipeline::next_layer() const {
  return uncopied_.empty() ? LayerProgress::kAllLayers : uncopied_.front().layer;
}

bool Pipeline::copy_layer() {
  bool done = false;
  const bool sound = attempt([&] {
    if (!uncopied_.empty()) return queue_layer();
    std::vector<Gate> last;
    transfer_->layers().for_each_gate(LayerProgress::kAllLayers,
                                      [&](Gate gate) { last.push_back(gate); });
    done = std::ranges::all_of(last, [&](Gate gate) { return copier_.passed(gate); });
  });
  if (sound && !done) return true;
  if (sound) {
    result_.count = order_.keys.size();
  } else {  // Only a GPU's driver can fail here.
    transfer_->layers().forgo();
    for (size_t slot = 0; slot < copier_.slots(); ++slot) attempt([&] { copier_.finish(slot); });
  }
  end_layers(sound ? Op::kCommit : Op::kRelease);
  return false;
}

void Pipeline::queue_layer() {
  const uint32_t layer = next_layer();
  while (next_layer() == layer) {
    const uint16_t group = uncopied_.front().group;
    begin_batch(group);
    for (; next_layer() == layer && uncopied_.front().group == group;
         uncopied_ = uncopied_.subspan(1)) {
      for (const KeptGrant& grant : kept_grants_) {
        if (grant.group != group) continue;
        grant.blocks.append_segments(uncopied_.front().begin, uncopied_.front().end, batch_.dram);
      }
    }
    // A slot has room for one layout at a time, so each group keeps to one slot.
    const size_t slot = group % copier_.slots();
    copier_.start(slot, batch_);
    transfer_->layers().add_gate(layer, slot, copier_.mark(slot));
  }
  transfer_->layers().reach(next_layer());
}

void Pipeline::end_layers(Op ending) {
  for (const Gate gate : transfer_->layers().take_gates()) copier_.retire(gate);
  for (const KeptGrant& grant : kept_grants_) session_.end_grant(ending, grant.id);
  kept_grants_.clear();
  kept_routes_.reset();
}

}  // namespace ucmd
