#include "common/memory.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <thread>

#include "common/pauses.h"

namespace ucmd {
namespace {

// Older C libraries lack these names. Older kernels refuse the calls, which only costs speed.
constexpr int kPopulateRead = 22;
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

size_t whole_pages(size_t bytes) { return round_up(bytes, sysconf(_SC_PAGESIZE)); }

std::byte* reserve_aligned(size_t bytes, int protection) {
  bytes = whole_pages(bytes);
  void* start = mmap(nullptr, bytes + kHugePageBytes, protection,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw_errno("mmap");
  const auto address = reinterpret_cast<uintptr_t>(start);
  const size_t lead = round_up(address, kHugePageBytes) - address;
  std::byte* aligned = static_cast<std::byte*>(start) + lead;
  if (lead > 0) munmap(start, lead);
  munmap(aligned + bytes, kHugePageBytes - lead);
  return aligned;
}

void allocate_file_range(int descriptor, size_t offset, size_t bytes) {
  while (fallocate(descriptor, 0, offset, bytes) != 0) {
    if (errno != EINTR) throw_errno("fallocate");
  }
}

// Returns false if there is no thread to spare.
template <typename Work>
bool in_background(Work work) {
  try {
    std::thread(work).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

}  // namespace

void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

Descriptor Descriptor::copy_of(int number) {
  const int copy = fcntl(number, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) throw_errno("dup");
  return Descriptor(copy);
}

void Descriptor::close() {
  if (number_ >= 0) ::close(std::exchange(number_, -1));
}

Mapping::Mapping(int descriptor, size_t bytes)
    : data_(reserve_aligned(bytes, PROT_NONE)), bytes_(bytes), owner_(getpid()) {
  const int flags = MAP_SHARED | MAP_FIXED | MAP_NORESERVE;
  if (mmap(data_, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0) == MAP_FAILED) {
    const int error = errno;
    munmap(data_, bytes);
    errno = error;
    throw_errno("mmap");
  }
  madvise(data_, bytes, MADV_DONTFORK);
  madvise(data_, bytes, MADV_DONTDUMP);
}

void Mapping::unmap() {
  // In a forked child, these addresses may by now belong to something else.
  if (bytes_ > 0 && getpid() == owner_) munmap(data_, std::exchange(bytes_, 0));
}

void Mapping::allocate(int descriptor, size_t offset, size_t bytes) {
  // MADV_COLLAPSE makes huge pages whatever the host's setting for shared memory is, but only
  // where a range already has a page.
  for (size_t at = round_up(offset, kHugePageBytes); at + kHugePageBytes <= offset + bytes;
       at += kHugePageBytes) {
    allocate_file_range(descriptor, at, 1);
    populate(at, 1);
    if (madvise(data_ + at, kHugePageBytes, kCollapse) != 0 && errno != EAGAIN) break;
  }
  allocate_file_range(descriptor, offset, bytes);
  populate(offset, bytes);
}

void Mapping::populate(size_t offset, size_t bytes) {
  madvise(data_ + offset, bytes, kPopulateRead);
}

void Mapping::lock(size_t bytes, bool lazily) {
  if ((lazily ? mlock2(data_, bytes, MLOCK_ONFAULT) : mlock(data_, bytes)) != 0)
    throw_errno("mlock");
}

void Mapping::unlock_from(size_t offset) { munlock(data_ + offset, bytes_ - offset); }

void allocate_from_nodes(const std::vector<unsigned>& nodes, bool only) {
  std::array<uint64_t, 16> mask{};
  for (const unsigned node : nodes) mask.at(node / 64) |= uint64_t{1} << node % 64;
  const int mode = only ? MPOL_BIND : MPOL_PREFERRED;
  if (syscall(SYS_set_mempolicy, mode, mask.data(), 64 * mask.size()) != 0) {
    throw_errno("set_mempolicy");
  }
}

void* map_private(size_t bytes) {
  std::byte* data = reserve_aligned(bytes, PROT_READ | PROT_WRITE);
  madvise(data, bytes, MADV_HUGEPAGE);
  return data;
}

// A page at a time, since the process can map and unmap nothing during a call.
void back_private(void* data, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kHugePageBytes) {
    std::byte* page = static_cast<std::byte*>(data) + at;
    const size_t page_bytes = std::min(bytes - at, kHugePageBytes);
    if (madvise(page, page_bytes, kPopulateWrite) != 0) return;
    madvise(page, page_bytes, kCollapse);
  }
}

// The memory may have moved by then. Backing whatever is in its place changes no byte.
void back_soon(void* data, size_t bytes) {
  if (this_thread_must_not_pause) in_background([=] { back_private(data, bytes); });
}

void* grow_private(void* data, size_t bytes, size_t new_bytes) {
  // Between aligned addresses the kernel moves whole page tables, and splits no huge page.
  std::byte* target = reserve_aligned(new_bytes, PROT_NONE);
  if (mremap(data, bytes, new_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, target) == MAP_FAILED) {
    throw_errno("mremap");
  }
  return target;
}

void unmap_private(void* data, size_t bytes) {
  auto unmap = [=] { munmap(data, bytes); };
  if (!this_thread_must_not_pause || bytes <= kHugePageBytes || !in_background(unmap)) unmap();
}

}  // namespace ucmd
