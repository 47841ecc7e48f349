#include "cache/recorder.h"

#include <algorithm>

namespace ucmd {
namespace {

constexpr size_t kMaxBytes = 16 << 20;

// Groups have the same keys, so one stands for all: the first of full attention, if there is one.
size_t recorded_group(const Namespace& space) {
  const auto& groups = space.spec.groups;
  return (std::ranges::find(groups, 0u, &GroupSpec::window) - groups.begin()) % groups.size();
}

}  // namespace

Recorder::Batch Recorder::drain(bool keep_recording) {
  recording_ = keep_recording;
  bytes_ = 0;
  return std::exchange(batch_, {});
}

Recorder::Note* Recorder::add(Kind kind, const Namespace& space, std::span<const Hash> keys,
                              Time now) {
  const size_t bytes = sizeof(Note) + keys.size_bytes();
  if (bytes_ + bytes > kMaxBytes) {
    ++batch_.dropped;
    return nullptr;
  }
  bytes_ += bytes;
  return &batch_.notes.emplace_back(
      Note{kind, now, space.spec.digest, space.position_bytes, {keys.begin(), keys.end()}});
}

void Recorder::requested(const Namespace& space, std::span<const Hash> keys, Time now) {
  if (recording_) add(Kind::kLookup, space, keys, now);
}

void Recorder::transferred(const Chain& chain, std::span<const Hash> keys, bool storing) {
  if (!recording_ || chain.group != recorded_group(chain.space)) return;
  Note* note = add(storing ? Kind::kStore : Kind::kLoad, chain.space, keys, chain.now);
  if (note == nullptr) return;
  if (chain.parent != nullptr) note->parent = *chain.parent;
  const Request& request = chain.request;
  const int64_t first_decoded = int64_t{request.transfer_keys} - request.decoded_keys;
  const int64_t end = request.first_position + keys.size();
  note->keys_before = request.first_position;
  note->decoded_keys = std::clamp<int64_t>(end - first_decoded, 0, keys.size());
  note->task = chain.hints().task;
}

}  // namespace ucmd
