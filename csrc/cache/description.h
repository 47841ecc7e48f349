#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ucmd {

// A namespace's description, taken apart. As text it is lines of compact JSON, which
// ipc/wire/description.py writes: the identity, an array that names its family and lists its
// slices, a string for each name, and an object of labels. Only the identity is required, and only
// it is hashed. This is a stored format.
struct Description {
  static constexpr size_t kMaxNames = 16;

  std::string identity;
  std::string family;              // See ipc/family.h.
  std::vector<std::string> names;  // With their quotes and escapes.
  std::string labels;

  static Description parse(std::string_view text);
  // Leaves out the labels, and then names, where a description would be too long with them.
  std::string text() const;
  // Adds the other's names, and its family and labels if there are none yet.
  void learn(const Description& other);

  uint32_t block_tokens() const;
  // Whether its model has `@private:` in its name, and then at least 16 hex digits.
  bool is_private() const;
  // These take a name as JSON writes it, with no quotes.
  bool has_name(const std::string& name) const;
  bool is_of_model(const std::string& model) const;  // Or of `model@anything`.
};

}  // namespace ucmd
