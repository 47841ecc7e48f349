#pragma once

#include <stdexcept>

#include "client/layout.h"

namespace ucmd {

// Names the engine's earlier work that a transfer must follow. Each kind of copier issues its own.
using Gate = uint64_t;

// The copies of one grant.
struct Batch {
  bool storing = false;
  uint16_t group = 0;
  const Layout* layout = nullptr;
  Gate gate = 0;
  // It is one layer of a load. Its gate may still be shut, and its slot still be copying others.
  bool layer_wise = false;
  uint32_t page_bytes = 0;
  Address arena = 0;
  uint64_t registered_bytes = 0;     // Of the arena, from its start.
  std::vector<Segment> dram;         // In the transfer's direction.
  std::vector<Segment> pool_reads;   // Into the tensors.
  std::vector<Segment> pool_writes;  // Out of the tensors, after any load into them.
};

struct CopyError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Moves bytes between an engine's tensors and granted pages. One queue's thread uses it.
//
// `start` and `finish` may throw CopyError, but only once the slot's copies have stopped.
class Copier {
 public:
  virtual ~Copier() = default;

  // How many batches may be under way, each in a slot of its own.
  virtual size_t slots() const { return 1; }
  // The most DRAM that a batch should cover. It sets how soon a cancellation takes effect.
  virtual uint32_t batch_bytes() const { return 128 << 20; }
  // The GPU whose pools it can use, or -1.
  virtual int device() const { return -1; }

  // Waits a moment for the gate, and says whether it has opened.
  virtual bool passed(Gate) { return true; }
  // The gate's transfer has ended. Any thread may call this.
  virtual void retire(Gate) {}

  // Whether it takes batches that are `layer_wise`.
  virtual bool copies_layers() const { return true; }
  // A gate that opens once the slot's copies so far are done, or 0 if `start` has done them.
  virtual Gate mark(size_t /*slot*/) { return 0; }

  virtual void start(size_t slot, const Batch& batch) = 0;
  virtual void finish(size_t /*slot*/) {}
};

}  // namespace ucmd
