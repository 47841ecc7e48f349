#include "tiering/catalog.h"

namespace ucmd {
namespace {

constexpr char kNamespaceRow = 'n';  // Sorts before the entries, which need it.
constexpr char kEntryRow = 'p';

// A row of version 1 has no stamp. With this after it, its size is no multiple of an extent's,
// which tells the two apart.
using StampEnd = uint32_t;
static_assert((sizeof(Stamp) + sizeof(StampEnd)) % sizeof(Extent) != 0);

void append(std::string& text, std::span<const std::byte> bytes) {
  text.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

std::string key_of(const Hash& digest) {
  std::string key(1, kNamespaceRow);
  append(key, bytes_of(digest));
  return key;
}

std::string key_of(const Extent& first) {
  std::string key(1, kEntryRow);
  append(key, bytes_of(__builtin_bswap32(first.first)));  // So that rows sort by page.
  return key;
}

Row row_of(const NamespaceSpec& spec) {
  const auto packed = spec.pack();
  Row row{key_of(spec.digest), ""};
  append(row.second, bytes_of(hash_of_key(packed)));
  append(row.second, packed);
  return row;
}

}  // namespace

// A block may have been stored again on another drive, or by another namespace, while the drive
// that has this entry was stalled or away.
bool Catalog::fits(BlockId block, const EntryKey& key, size_t drive) const {
  return !tier_.any_entry(block, [&](const Entry& other) {
    return other.volume != drive || other.key.space != key.space || other.key.shard == key.shard;
  });
}

void Catalog::add(BlockId block, EntryId id, uint64_t checksum) {
  if (id >= checksums_.size()) checksums_.resize(id + size_t{1});
  checksums_[id] = checksum;
  const Entry& entry = tier_.entries()[id];
  tier_.publish(block, id, namespaces_.of(entry.key).shards_needed[entry.key.group]);
  namespaces_.entry_added(entry.key, &Namespace::lower);
  ++entries_;
  // Also on a restore, since the namespace may have gained names while the drive was away.
  Book& book = books_[entry.volume];
  if (++book.entries[entry.key.space] == 1) {
    book.changes.push_back(row_of(namespaces_.of(entry.key).spec));
  }
}

void Catalog::publish(BlockId block, EntryId id, uint64_t checksum) {
  const Entry& entry = tier_.entries()[id];
  if (namespaces_.retention.refuses(entry.stamp) || !fits(block, entry.key, entry.volume)) return;
  add(block, id, checksum);
  Book& book = books_[entry.volume];
  std::string& value = book.changes.emplace_back(key_of(entry.extent), "").second;
  value.reserve(sizeof(Entry));
  append(value, bytes_of(entry.key));
  append(value, bytes_of(checksum));
  append(value, bytes_of(entry.stamp));
  append(value, bytes_of(StampEnd{}));
  tier_.entries().for_each_extent(id, [&](Extent extent) { append(value, bytes_of(extent)); });
}

void Catalog::withdraw(const Entry& entry) {
  Book& book = books_[entry.volume];
  if (!book.keeps_rows) book.changes.emplace_back(key_of(entry.extent), "");
  --entries_;
  if (const auto count = book.entries.find(entry.key.space); --count->second == 0) {
    book.entries.erase(count);
    if (!book.keeps_rows) book.changes.emplace_back(key_of(entry.key.space), "");
  }
  namespaces_.entry_removed(entry.key, &Namespace::lower);
}

void Catalog::renamed(const Namespace& space) {
  for (Book& book : books_) {
    if (book.entries.contains(space.spec.digest)) book.changes.push_back(row_of(space.spec));
  }
}

std::vector<Row> Catalog::take_changes(size_t drive) {
  Book& book = books_.at(drive);
  const auto end = book.changes.begin() + std::min(book.changes.size(), kRowsPerBatch);
  std::vector<Row> batch(std::move_iterator(book.changes.begin()), std::move_iterator(end));
  book.changes.erase(book.changes.begin(), end);
  return batch;
}

void Catalog::restore(size_t drive, std::span<const Row> rows) {
  Book& book = books_.at(drive);
  for (const Row& row : rows) {
    try {
      if (row.first.starts_with(kNamespaceRow)) restore_namespace(book, row);
      if (row.first.starts_with(kEntryRow)) restore_entry(drive, row);
    } catch (const ProtocolError&) {
      book.changes.emplace_back(row.first, "");
    }
  }
}

void Catalog::restore_namespace(Book& book, const Row& row) {
  auto value = std::as_bytes(std::span(row.second));
  const auto checksum = take<Hash>(value);
  NamespaceSpec spec = NamespaceSpec::unpack(value);
  if (checksum != hash_of_key(value) || row.first != key_of(spec.digest)) {
    throw ProtocolError("a row is damaged");
  }
  book.restoring.push_back(&namespaces_.open(spec));
}

void Catalog::restore_entry(size_t drive, const Row& row) {
  auto value = std::as_bytes(std::span(row.second));
  const auto key = take<EntryKey>(value);
  const auto checksum = take<uint64_t>(value);
  Stamp stamp;
  if (value.size() % sizeof(Extent) != 0) {
    stamp = take<Stamp>(value);
    take<StampEnd>(value);
  }
  const auto extents = array_of<Extent>(value);
  const Namespace* space = namespaces_.vouch_for(key);
  if (!space || extents.empty() || row.first != key_of(extents[0])) {
    throw ProtocolError("a row is damaged");
  }
  if (namespaces_.retention.refuses(stamp)) throw ProtocolError("it may be kept no longer");
  if (!has_room(1)) {
    ++books_[drive].surplus;
    throw ProtocolError("the index is full");
  }
  const BlockId block = tier_.claim(space->first_group + key.group, key);
  const EntryId entry =
      fits(block, key, drive) ? tier_.create_at(key, stamp, drive, extents) : kNone;
  if (entry != kNone) {
    add(block, entry, checksum);
  }
  tier_.unclaim(block);
  if (entry == kNone) throw ProtocolError("a row repeats a key, or lies outside its drive");
}

uint64_t Catalog::end_restore(size_t drive) {
  Book& book = books_.at(drive);
  for (Namespace* space : std::exchange(book.restoring, {})) {
    const Hash& digest = space->spec.digest;
    if (!book.entries.contains(digest)) book.changes.emplace_back(key_of(digest), "");
    namespaces_.close(*space);
  }
  return std::exchange(book.surplus, 0);
}

}  // namespace ucmd
