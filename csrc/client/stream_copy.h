#pragma once

#include <string>
#include <string_view>

#include "client/layout.h"

namespace ucmd {

// Copies tiles between host tensors and packed pages. There is at least one. All stores are visible
// on return.
using CopyTiles = void (*)(const Layout& layout, std::span<const Segment> tiles, bool storing);

// The instruction sets that this processor can copy with, best first. The last is "memcpy"; the
// others use non-temporal stores, which neither read the destination nor flush the engine's caches.
std::vector<std::string> instruction_sets();
CopyTiles tile_copier(std::string_view instruction_set);

// A block's pieces lie at one offset in tensors that are aligned alike, so they compete for the
// same few sets of the processor's cache. Short pieces are therefore read a stripe of each tile in
// turn, which works best with many tiles in a call.
bool copies_in_stripes(const Layout& layout, bool storing);

}  // namespace ucmd
