#include "cache/description.h"

#include <algorithm>
#include <cstdio>

#include "ipc/protocol.h"

namespace ucmd {

Description Description::parse(std::string_view text) {
  auto next_line = [&] {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    return line;
  };
  Description parsed{std::string(next_line())};
  while (!text.empty()) {
    const std::string_view line = next_line();
    if (line.starts_with('"') && parsed.names.size() < kMaxNames) parsed.names.emplace_back(line);
    if (line.starts_with('[')) parsed.family = line;
    if (line.starts_with('{')) parsed.labels = line;
  }
  return parsed;
}

std::string Description::text() const {
  std::string text = identity;
  auto add = [&](const std::string& line) {
    if (!line.empty() && text.size() + line.size() < kMaxDescriptionBytes) text += '\n' + line;
  };
  add(family);
  std::ranges::for_each(names, add);
  add(labels);
  return text;
}

void Description::learn(const Description& other) {
  for (const std::string& name : other.names) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  // The oldest give way, but not the first: metrics go by that one.
  if (names.size() > kMaxNames) names.erase(names.begin() + 1, names.end() - (kMaxNames - 1));
  if (family.empty()) family = other.family;
  if (labels.empty()) labels = other.labels;
}

// The identity has sorted keys and no spaces, so this and `is_of_model` need no parser.
uint32_t Description::block_tokens() const {
  uint32_t tokens = 0;
  std::sscanf(identity.c_str(), "{\"block_tokens\":%9u", &tokens);
  return tokens;
}

bool Description::is_private() const {
  constexpr std::string_view kModel = "\"format\":1,\"model\":\"", kMark = "@private:";
  const size_t start = identity.find(kModel);
  if (start == std::string::npos) return false;
  const std::string_view model =
      std::string_view(identity).substr(start, identity.find("\",\"shards\":", start) - start);
  const size_t mark = model.find(kMark);
  if (mark == std::string::npos) return false;
  const std::string_view secret = model.substr(mark + kMark.size(), 16);
  return secret.size() == 16 && secret.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool Description::has_name(const std::string& name) const {
  return std::ranges::count(names, '"' + name + '"') > 0;
}

bool Description::is_of_model(const std::string& model) const {
  const std::string start = "\"format\":1,\"model\":\"" + model;
  return identity.find(start + '"') != std::string::npos ||
         identity.find(start + '@') != std::string::npos;
}

}  // namespace ucmd
