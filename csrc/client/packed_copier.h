#pragma once

#include <functional>

#include "client/copier.h"

namespace ucmd {

// For tensors that only their own framework can reach. Whole blocks pass through a host buffer,
// and a callback moves them between it and the tensors.
class PackedCopier final : public Copier {
 public:
  using Move = std::function<void(const Batch& batch, const std::vector<uint32_t>& block_ids,
                                  std::span<std::byte> blocks)>;

  explicit PackedCopier(Move move) : move_(std::move(move)) {}

  uint32_t batch_bytes() const override { return 32 << 20; }
  bool copies_layers() const override { return false; }
  void start(size_t slot, const Batch& batch) override;

 private:
  Move move_;
  std::vector<std::byte> buffer_;
};

}  // namespace ucmd
