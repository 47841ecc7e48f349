#pragma once

// Anonymous files. Python's own os.memfd_create is absent from the builds that conda-forge and uv
// distribute, and so are its flags and fcntl's seals.

#include <cstddef>

namespace ucmd {

// Each returns a descriptor that is the caller's.
int create_memfd(const char* name);
// One that no client can shrink, which would be a SIGBUS for the others.
int create_sealed_memfd(const char* name, size_t bytes, bool huge_pages, bool may_grow);
// Frees a range's memory, as sealing still allows.
void punch_hole(int descriptor, size_t offset, size_t bytes);

}  // namespace ucmd
