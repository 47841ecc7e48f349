#pragma once

// Turns a caller's keys and block ids into native arrays, and names any mistake in them.

#include "bindings/bindings.h"
#include "client/transfer.h"

namespace ucmd::bindings {

Hash key_from(nb::handle key);
// Takes hashes packed into one bytes object, or a list of keys.
std::vector<Hash> keys_from(nb::handle keys);
// `required_from` is the first position that must have a block.
std::vector<uint32_t> block_ids_from(nb::handle ids, size_t keys, uint32_t blocks,
                                     size_t required_from);
TaskLabel task_from(std::string_view task);

}  // namespace ucmd::bindings
