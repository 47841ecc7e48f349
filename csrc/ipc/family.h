#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "common/hash.h"

namespace ucmd {

// Namespaces that differ only in how they split a model over shards form a *family*. Each says so
// in one line of its description, which ipc/client/slices.py writes: a JSON array of the family's
// digest and then the numbers of each SliceRun. This is a stored format.

// What one shard has of some consecutive tensors of the whole model. Each tensor is split along one
// dimension, into *heads*. The shard's part of it is `rows` rows, each with `unit` bytes of every
// head from `first_head` to `end_head`.
struct SliceRun {
  uint32_t group;
  uint32_t shard;
  uint32_t first_tensor;
  uint32_t tensors;
  uint32_t offset;  // Of the first, in the shard's packed block.
  uint32_t stride;  // From one to the next.
  uint32_t rows;
  uint32_t unit;
  uint32_t row_stride;
  uint32_t first_head;
  uint32_t end_head;
};

// Both take that line, and give nothing if it makes no sense.
std::optional<Hash> family_digest(std::string_view line);
std::vector<SliceRun> slice_runs(std::string_view line);

}  // namespace ucmd
