#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <vector>

namespace ucmd {

// The other side broke the protocol.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A single-producer, single-consumer queue of length-prefixed messages in shared memory.
struct Ring {
  static constexpr uint32_t kBytes = 256 << 10;

  // Both count bytes, and wrap.
  alignas(128) std::atomic<uint32_t> written;
  std::atomic<uint32_t> reader_asleep;
  alignas(128) std::atomic<uint32_t> read;
  alignas(128) std::byte data[kBytes];
};

// Each end keeps its own position and checks the other's, which may be garbage.
class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  // Sends the parts as one message, or returns false if that would not leave `spare` bytes free.
  bool push(std::initializer_list<std::span<const std::byte>> parts, size_t spare = 0);
  // Ask after `push`: a reader that is not asleep by now will see the message.
  bool reader_is_asleep() const { return ring_.reader_asleep.load(); }
  // The same, but true once for each sleep. Only for a way of waking that the reader still notices
  // if it falls asleep afterwards, as it does an eventfd and does not a futex.
  bool must_wake_reader() { return reader_is_asleep() && ring_.reader_asleep.exchange(0); }

 private:
  void write(std::span<const std::byte> bytes);

  Ring& ring_;
  uint32_t position_ = 0;
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}

  bool empty() const { return ring_.written.load() == position_; }
  // In bytes. A writer that breaks the protocol can make it any number.
  uint32_t waiting() const { return ring_.written.load() - position_; }
  // Copies the next message to `buffer`, out of the writer's reach, and returns it. The ring must
  // not be empty.
  std::span<const std::byte> pop(std::vector<std::byte>& buffer);
  // Check `empty` again between announcing sleep and sleeping.
  void announce_sleep(bool asleep) { ring_.reader_asleep.store(asleep); }
  uint32_t position() const { return position_; }

 private:
  void read(std::byte* to, uint32_t bytes);

  Ring& ring_;
  uint32_t position_ = 0;
};

}  // namespace ucmd
