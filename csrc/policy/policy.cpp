#include "policy/policy.h"

#include <stdexcept>

#include "policy/adaptive.h"
#include "policy/arc.h"
#include "policy/lfu.h"
#include "policy/lru.h"
#include "policy/unicache.h"

namespace ucmd {

std::vector<std::string> policy_names() { return {"lru", "lfu", "arc", "unicache", "adaptive"}; }

std::unique_ptr<Policy> make_policy(std::string_view name, const BlockIndex& index,
                                    const PolicyLimits& limits) {
  if (name == "lru") return std::make_unique<Lru>(index);
  if (name == "lfu") return std::make_unique<Lfu>(index, limits);
  if (name == "arc") return std::make_unique<Arc>(index, limits);
  if (name == "unicache") return std::make_unique<UniCache>(index);
  if (name == "adaptive") return std::make_unique<Adaptive>(index, limits);
  throw std::invalid_argument("unknown policy " + std::string(name));
}

}  // namespace ucmd
