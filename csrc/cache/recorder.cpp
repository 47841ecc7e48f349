#include "cache/recorder.h"

#include <algorithm>

namespace ucmd {
namespace {

constexpr size_t kMaxBytes = 16 << 20;

}  // namespace

Recorder::Batch Recorder::drain(bool keep_recording) {
  recording_ = keep_recording;
  bytes_ = 0;
  return std::exchange(batch_, {});
}

Recorder::Note* Recorder::add(Kind kind, const Namespace& space, std::span<const Hash> keys,
                              Time now) {
  const auto& groups = space.spec.groups;
  const size_t bytes = sizeof(Note) + keys.size_bytes() +
                       groups.size() * (sizeof(GroupSpec) + 4 * groups[0].shard_bytes.size());
  if (bytes_ + bytes > kMaxBytes) {
    ++batch_.dropped;
    return nullptr;
  }
  bytes_ += bytes;
  Note& note = batch_.notes.emplace_back(
      Note{kind, now, space.family->digest, space.position_bytes, {keys.begin(), keys.end()}});
  if (has_parts(space.spec) || space.spec.windowed()) note.groups = groups;
  return &note;
}

void Recorder::requested(const Namespace& space, uint64_t request, std::span<const Hash> keys,
                         uint32_t engine_keys, uint32_t loadable_keys, std::string_view task,
                         Time now) {
  Note* note = recording_ ? add(Kind::kLookup, space, keys, now) : nullptr;
  if (note == nullptr) return;
  note->request = request;
  note->engine_keys = engine_keys;
  note->loadable_keys = loadable_keys;
  note->task = task;
}

void Recorder::ended(const Namespace& space, uint64_t request, uint32_t reply_tokens, Time now) {
  Note* note = recording_ ? add(Kind::kEnd, space, {}, now) : nullptr;
  if (note == nullptr) return;
  note->request = request;
  note->reply_tokens = reply_tokens;
}

void Recorder::transferred(const Chain& chain, std::span<const Hash> keys, bool storing) {
  if (!recording_ || chain.group != leading_group(chain.space)) return;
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
