#include "ipc/ring.h"

#include <algorithm>
#include <cstring>

#include "common/memory.h"

namespace ucmd {

bool RingWriter::push(std::initializer_list<std::span<const std::byte>> parts, size_t spare) {
  size_t length = 0;
  for (const auto part : parts) length += part.size();
  const uint32_t waiting = position_ - ring_.read.load(std::memory_order_acquire);
  if (waiting + sizeof(uint32_t) + length + spare > Ring::kBytes) return false;
  write(bytes_of(static_cast<uint32_t>(length)));
  for (const auto part : parts) write(part);
  ring_.written.store(position_);
  return true;
}

void RingWriter::write(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  const size_t at = position_ % Ring::kBytes;
  const size_t before_wrap = std::min(bytes.size(), Ring::kBytes - at);
  std::memcpy(ring_.data + at, bytes.data(), before_wrap);
  std::memcpy(ring_.data, bytes.data() + before_wrap, bytes.size() - before_wrap);
  position_ += bytes.size();
}

std::span<const std::byte> RingReader::pop(std::vector<std::byte>& buffer) {
  const uint32_t waiting = ring_.written.load(std::memory_order_acquire) - position_;
  uint32_t length;
  if (waiting < sizeof length || waiting > Ring::kBytes) {
    throw ProtocolError("the ring's write position is out of range");
  }
  read(reinterpret_cast<std::byte*>(&length), sizeof length);
  if (length == 0 || length > waiting - sizeof length) {
    throw ProtocolError("a ring message has an impossible length");
  }
  if (buffer.size() < length) buffer.resize(length);
  read(buffer.data(), length);
  ring_.read.store(position_, std::memory_order_release);
  return {buffer.data(), length};
}

void RingReader::read(std::byte* to, uint32_t bytes) {
  const size_t at = position_ % Ring::kBytes;
  const size_t before_wrap = std::min<size_t>(bytes, Ring::kBytes - at);
  std::memcpy(to, ring_.data + at, before_wrap);
  std::memcpy(to + before_wrap, ring_.data, bytes - before_wrap);
  position_ += bytes;
}

}  // namespace ucmd
