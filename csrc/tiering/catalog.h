#pragma once

#include <deque>
#include <string>

#include "cache/namespaces.h"
#include "cache/tier.h"

namespace ucmd {

// A key and a value of a drive's index. An empty value deletes the key.
using Row = std::pair<std::string, std::string>;

constexpr size_t kRowsPerBatch = 4096;

// Turns the drives' entries into rows for their workers to keep, and back. The rows are a stored
// format: see docs/architecture.md. They may lag behind the pages, which their checksums cover.
class Catalog {
 public:
  Catalog(Tier& tier, size_t drives, Namespaces& namespaces)
      : tier_(tier), namespaces_(namespaces), books_(drives) {}

  void set_max_entries(uint64_t entries) { max_entries_ = entries; }
  // For a drive that has been removed, whose number another may get.
  void drop_changes(size_t drive) { books_.at(drive).changes.clear(); }

  // Each entry costs the daemon memory, so their number has a bound.
  bool has_room(uint32_t entries) const { return entries_ + entries <= max_entries_; }
  uint64_t checksum(EntryId entry) const { return checksums_[entry]; }

  // Publishes an entry whose bytes have been written.
  void publish(BlockId block, EntryId entry, uint64_t checksum);
  void withdraw(const Entry& entry);
  void renamed(const Namespace& space);
  // The oldest changes to a drive's rows that have not been taken, in order: a batch at most.
  std::vector<Row> take_changes(size_t drive);
  // While this is set, entries leave memory and keep their rows, for when the drive is back.
  void keep_rows(size_t drive, bool keep) { books_.at(drive).keeps_rows = keep; }

  // Takes a drive's rows, in the order of their keys. Those that make no sense are deleted, and so
  // are those past the bound. The second returns how many entries the bound has cost.
  void restore(size_t drive, std::span<const Row> rows);
  uint64_t end_restore(size_t drive);

 private:
  struct Book {
    std::deque<Row> changes;
    std::unordered_map<Hash, uint64_t, HashHasher> entries;  // By namespace. Each has a row.
    std::vector<Namespace*> restoring;  // Kept open until their entries have come.
    uint64_t surplus = 0;
    bool keeps_rows = false;
  };

  bool fits(BlockId block, const EntryKey& key, size_t drive) const;
  void add(BlockId block, EntryId entry, uint64_t checksum);
  void restore_namespace(Book& book, const Row& row);
  void restore_entry(size_t drive, const Row& row);

  Tier& tier_;
  Namespaces& namespaces_;
  uint64_t max_entries_ = 0;
  uint64_t entries_ = 0;
  std::vector<Book> books_;
  HugeVector<uint64_t> checksums_;  // By entry.
};

}  // namespace ucmd
