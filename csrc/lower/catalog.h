#pragma once

#include <string>

#include "cache/namespaces.h"
#include "lower/volumes.h"

namespace ucmd {

// A key and a value of a volume's index. An empty value deletes the key.
using Row = std::pair<std::string, std::string>;

// Turns the tier's entries into rows for their volumes to keep, and back. The rows are a stored
// format: see docs/architecture.md. They may lag behind the pages, which their checksums cover.
class Catalog {
 public:
  Catalog(Volumes& volumes, Namespaces& namespaces);

  // Publishes an entry whose bytes have been written.
  void publish(BlockId block, EntryId entry);
  // The changes to a volume's rows since the last call, in order.
  std::vector<Row> take_changes(size_t volume);

  // Takes a volume's rows, in the order of their keys. Those that make no sense are deleted.
  void restore(size_t volume, std::span<const Row> rows);
  void end_restore(size_t volume);

 private:
  struct Book {
    std::vector<Row> changes;
    std::unordered_set<Hash, HashHasher> named;     // The namespaces with a row among the changes.
    std::unordered_set<Hash, HashHasher> restored;  // Those of which an entry has come back.
    std::vector<Namespace*> restoring;              // Kept open until their entries have come.
  };

  void restore_namespace(Book& book, const Row& row);
  void restore_entry(size_t volume, const Row& row);

  Volumes& volumes_;
  Tier& tier_;
  Namespaces& namespaces_;
  std::vector<Book> books_;
};

}  // namespace ucmd
