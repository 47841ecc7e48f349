#include "ipc/family.h"

#include <array>
#include <bit>
#include <charconv>

namespace ucmd {

namespace {

constexpr size_t kDigestEnd = 2 + 2 * sizeof(Hash);  // After a bracket, a quote and the digits.

// Takes a comma and a number off the front.
bool take_number(std::string_view& text, uint32_t& number) {
  if (!text.starts_with(',')) return false;
  const auto [end, error] = std::from_chars(text.data() + 1, text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc();
}

}  // namespace

std::optional<Hash> family_digest(std::string_view line) {
  if (line.size() <= kDigestEnd || line[kDigestEnd] != '"') return std::nullopt;
  std::array<uint8_t, sizeof(Hash)> bytes{};
  for (size_t at = 0; at < bytes.size(); ++at) {
    const char* digits = &line[2 + 2 * at];
    if (std::from_chars(digits, digits + 2, bytes[at], 16).ptr != digits + 2) return std::nullopt;
  }
  return std::bit_cast<Hash>(bytes);
}

std::vector<SliceRun> slice_runs(std::string_view line) {
  if (!family_digest(line)) return {};
  line.remove_prefix(kDigestEnd + 1);
  std::vector<SliceRun> runs;
  while (line != "]") {
    SliceRun& run = runs.emplace_back();
    for (uint32_t* number :
         {&run.group, &run.shard, &run.first_tensor, &run.tensors, &run.offset, &run.stride,
          &run.rows, &run.unit, &run.row_stride, &run.first_head, &run.end_head}) {
      if (!take_number(line, *number)) return {};
    }
  }
  return runs;
}

}  // namespace ucmd
