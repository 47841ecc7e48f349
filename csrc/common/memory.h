#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <utility>
#include <vector>

namespace ucmd {

constexpr size_t kHugePageBytes = 2 << 20;

constexpr uint64_t divide_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit; }
constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return divide_up(value, unit) * unit; }

[[noreturn]] void throw_errno(const char* what);

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor() { close(); }

  static Descriptor copy_of(int number);
  int number() const { return number_; }
  int release() { return std::exchange(number_, -1); }
  void close();

 private:
  int number_;
};

// A shared mapping of a file, aligned for huge pages. It may reach past the file's end. Forked
// children do not inherit it, so they cannot keep an arena allocated.
class Mapping {
 public:
  Mapping(int descriptor, size_t bytes);
  Mapping(const Mapping&) = delete;
  ~Mapping() { unmap(); }

  std::byte* data() const { return data_; }
  size_t size() const { return bytes_; }

  // Backs a range with memory now, in huge pages where the kernel has them, so that no later
  // access can raise SIGBUS.
  void allocate(int descriptor, size_t offset, size_t bytes);
  // Fills in this process's page tables.
  void populate(size_t offset, size_t bytes);
  // With `lazily`, each page is locked as it is populated.
  void lock(size_t bytes, bool lazily);
  void unlock_from(size_t offset);
  void unmap();

 private:
  std::byte* data_;
  size_t bytes_;
  pid_t owner_;
};

// Has the calling thread allocate from these NUMA nodes: only from them, or from the one by choice.
void allocate_from_nodes(const std::vector<unsigned>& nodes, bool only);

// Zeros in huge pages, which are backed as they are touched.
void* map_private(size_t bytes);
// Backs it with huge pages now, if the kernel can. Other threads may be using it.
void back_private(void* data, size_t bytes);
// The same in the background, for a thread that must not pause. Others back it as they touch it.
void back_soon(void* data, size_t bytes);
// Returns the new address. The pages move, and their bytes are not copied.
void* grow_private(void* data, size_t bytes, size_t new_bytes);
void unmap_private(void* data, size_t bytes);

template <typename T>
std::span<const std::byte> bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

}  // namespace ucmd
