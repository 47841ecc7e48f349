#include "policy/policy.h"

#include <stdexcept>

#include "policy/lru.h"

namespace ucmd {

std::vector<std::string> policy_names() { return {"lru"}; }

std::unique_ptr<Policy> make_policy(std::string_view name, const BlockIndex& index) {
  if (name == "lru") return std::make_unique<Lru>(index);
  throw std::invalid_argument("unknown policy " + std::string(name));
}

}  // namespace ucmd
