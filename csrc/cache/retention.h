#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <vector>

namespace ucmd {

// In milliseconds since 1970. Unlike the steady clock, it means the same after a restart.
inline uint64_t wall_milliseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::floor<std::chrono::milliseconds>(now).count();
}

// Whose an entry is, and since when. It goes with the entry to every tier: a stored format.
struct Stamp {
  uint64_t salt = 0;       // A digest, or 0 for none.
  uint64_t stored_at = 0;  // 0 for an entry of ucmd 0.1, whose salt is not known either.
};

// Which entries may be kept no longer. Those are not served, and do not move between tiers.
struct Retention {
  uint64_t max_age = 0;  // In milliseconds, or 0 for no limit.
  // Sweeps run ahead of `max_age`, so that lookups need not check each block.
  uint64_t sweeping_to = 0;
  uint64_t swept_to = 0;
  std::vector<uint64_t> purged_salts;

  // What was stored before this is too old.
  uint64_t cutoff() const {
    if (max_age == 0) return 0;
    return std::max(sweeping_to, std::max(wall_milliseconds(), max_age + 1) - max_age);
  }
  bool sweep_is_late() const { return max_age > 0 && swept_to + max_age < wall_milliseconds(); }
  bool purges(uint64_t salt) const { return std::ranges::count(purged_salts, salt) > 0; }
  bool refuses(const Stamp& stamp) const {
    if (stamp.stored_at < cutoff()) return true;
    return !purged_salts.empty() && (stamp.stored_at == 0 || purges(stamp.salt));
  }
};

}  // namespace ucmd
