#include "common/memfd.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/memory.h"

namespace ucmd {

int create_memfd(const char* name) {
  const int descriptor = memfd_create(name, MFD_CLOEXEC);
  if (descriptor < 0) throw_errno("memfd_create");
  return descriptor;
}

int create_sealed_memfd(const char* name, size_t bytes, bool huge_pages, bool may_grow) {
  const unsigned huge = huge_pages ? MFD_HUGETLB | MFD_HUGE_2MB : 0;
  Descriptor file(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING | huge));
  if (file.number() < 0) throw_errno("memfd_create");
  if (ftruncate(file.number(), bytes) != 0) throw_errno("ftruncate");
  const int seals = F_SEAL_SHRINK | (may_grow ? 0 : F_SEAL_GROW);
  if (fcntl(file.number(), F_ADD_SEALS, seals) != 0) throw_errno("seal");
  return file.release();
}

void punch_hole(int descriptor, size_t offset, size_t bytes) {
  if (fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes) != 0) {
    throw_errno("fallocate");
  }
}

}  // namespace ucmd
