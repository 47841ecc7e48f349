// Preloaded into a daemon. While a file `hang`, `fail-reads` or `fail-writes` lies beside a slab,
// the slab behaves as it would on a drive that does that.

#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

namespace {

ssize_t transfer(const char* call, const char* failure, int file, const iovec* buffers, int count,
                 off64_t offset, int flags) {
  const auto directory =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(file)).parent_path();
  while (exists(directory / "hang")) usleep(10'000);
  if (exists(directory / failure)) return errno = EIO, -1;
  const auto real = reinterpret_cast<decltype(&preadv64v2)>(dlsym(RTLD_NEXT, call));
  return real(file, buffers, count, offset, flags);
}

}  // namespace

ssize_t preadv64v2(int file, const iovec* buffers, int count, off64_t offset, int flags) {
  return transfer(__func__, "fail-reads", file, buffers, count, offset, flags);
}

ssize_t pwritev64v2(int file, const iovec* buffers, int count, off64_t offset, int flags) {
  return transfer(__func__, "fail-writes", file, buffers, count, offset, flags);
}
