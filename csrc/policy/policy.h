#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cache/block_index.h"

namespace ucmd {

// Chooses which block a tier evicts next. It may choose only an evictable block, that is, an
// unclaimed leaf, so under every policy a prefix loses its tail before its head.
class Policy {
 public:
  virtual ~Policy() = default;

  // The block became resident.
  virtual void added(BlockId block) = 0;
  // The block is resident no longer.
  virtual void removed(BlockId block) = 0;
  // A lookup, load or store used these blocks, given head first. Some may not be resident.
  virtual void used(std::span<const BlockId> path) = 0;
  // The block lost its last claim or child. Gaining one is not announced.
  virtual void became_evictable(BlockId block) = 0;
  // The block to evict now, or kNone if none is evictable.
  virtual BlockId victim() = 0;
};

std::vector<std::string> policy_names();
std::unique_ptr<Policy> make_policy(std::string_view name, const BlockIndex& index);

}  // namespace ucmd
