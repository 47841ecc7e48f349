#include "client/gather.h"

#include <algorithm>
#include <map>

#include "ipc/family.h"

namespace ucmd {

namespace {

constexpr size_t kMaxPieces = 1 << 20;

// Consecutive heads of one tensor, in one shard's packed block.
struct HeadRange {
  uint16_t shard;
  uint64_t begin;
  uint64_t end;
  uint64_t offset;  // Of the first head's first row.
  uint64_t row_stride;
  uint64_t unit;
  uint64_t head_bytes;

  uint64_t offset_of(uint64_t head, uint64_t byte) const {
    return offset + byte / unit * row_stride + (head - begin) * unit + byte % unit;
  }
  // If its bytes are consecutive, a lone head can be read in rows of any length.
  void adopt_unit(uint64_t other) {
    if (row_stride == unit) row_stride = unit = other;
  }
};

using HeadsByTensor = std::map<uint64_t, std::vector<HeadRange>>;

// Leaves out whatever does not lie within its block.
HeadsByTensor heads_of(const NamespaceSpec& space, uint16_t group) {
  HeadsByTensor tensors;
  size_t count = 0;
  const auto& shard_bytes = space.groups[group].shard_bytes;
  for (const SliceRun& run : slice_runs(space.description)) {
    if (run.group != group || run.shard >= shard_bytes.size()) continue;
    const uint64_t row_bytes = uint64_t{run.end_head - run.first_head} * run.unit;
    if (run.first_head >= run.end_head || run.rows == 0 || row_bytes == 0 ||
        row_bytes > run.row_stride) {
      continue;
    }
    const uint64_t reach = uint64_t{run.rows - 1} * run.row_stride + row_bytes;
    for (uint64_t number = 0; number < run.tensors && ++count <= kMaxPieces; ++number) {
      const uint64_t offset = run.offset + number * run.stride;
      if (reach > shard_bytes[run.shard] || offset > shard_bytes[run.shard] - reach) break;
      tensors[run.first_tensor + number].push_back(
          {static_cast<uint16_t>(run.shard), run.first_head, run.end_head, offset, run.row_stride,
           run.unit, uint64_t{run.rows} * run.unit});
    }
  }
  return tensors;
}

// For the heads from `begin` to `end`. A piece's entry is as yet the number of its shard.
bool append_pieces(HeadRange from, HeadRange to, uint64_t begin, uint64_t end,
                   std::vector<Gather::Piece>& pieces) {
  from.adopt_unit(to.unit);
  to.adopt_unit(from.unit);
  const uint64_t together = from.unit == to.unit ? end - begin : 1;
  for (uint64_t head = begin; head < end; head += together) {
    for (uint64_t byte = 0, bytes; byte < to.head_bytes; byte += bytes) {
      if (pieces.size() == kMaxPieces) return false;
      bytes = std::min(from.unit - byte % from.unit, to.unit - byte % to.unit);
      pieces.push_back({from.shard, static_cast<uint32_t>(from.offset_of(head, byte)),
                        static_cast<uint32_t>(to.offset_of(head, byte)),
                        static_cast<uint32_t>(bytes * together)});
    }
  }
  return true;
}

}  // namespace

std::shared_ptr<const Gather> Gather::of_own_entry(uint32_t bytes) {
  return std::make_shared<Gather>(Gather{.entry_bytes = {bytes}, .pieces = {{0, 0, 0, bytes}}});
}

std::shared_ptr<const Gather> Gather::between(const NamespaceSpec& source, const NamespaceSpec& own,
                                              uint16_t group, uint16_t shard) {
  if (group >= source.groups.size() || group >= own.groups.size()) return nullptr;
  HeadsByTensor stored = heads_of(source, group);
  auto gather = std::make_shared<Gather>();
  std::vector<Piece> pieces;
  for (const auto& [tensor, ranges] : heads_of(own, group)) {
    for (const HeadRange& to : ranges) {
      for (uint64_t head = to.begin; to.shard == shard && head < to.end;) {
        // Of the shards that have a replicated head, the first will do.
        const auto from = std::ranges::find_if(stored[tensor], [&](const HeadRange& each) {
          return each.begin <= head && head < each.end && each.head_bytes == to.head_bytes;
        });
        if (from == stored[tensor].end()) return nullptr;
        const uint64_t end = std::min(from->end, to.end);
        if (!append_pieces(*from, to, std::exchange(head, end), end, pieces)) return nullptr;
        gather->shards.set(from->shard);
      }
    }
  }
  if (pieces.empty()) return nullptr;

  gather->source = source.digest;
  std::array<uint32_t, kMaxShards> entry_of{};
  for (size_t each = 0; each < kMaxShards; ++each) {
    if (!gather->shards[each]) continue;
    entry_of[each] = gather->entry_bytes.size();
    gather->entry_bytes.push_back(source.groups[group].shard_bytes[each]);
  }
  std::ranges::sort(pieces, {}, &Piece::offset);
  for (Piece piece : pieces) {
    piece.entry = entry_of[piece.entry];
    Piece* last = gather->pieces.empty() ? nullptr : &gather->pieces.back();
    if (last && last->entry == piece.entry && last->offset + last->bytes == piece.offset &&
        last->entry_offset + last->bytes == piece.entry_offset) {
      last->bytes += piece.bytes;
    } else {
      gather->pieces.push_back(piece);
    }
  }
  return gather;
}

void GrantedBlocks::reset(std::shared_ptr<const Gather> gather) {
  gather_ = std::move(gather);
  extents_.clear();
  entry_ends_.assign(1, 0);
}

void GrantedBlocks::add(uint32_t block_id, Address address, uint64_t bytes) {
  const auto& sizes = gather_->entry_bytes;
  const uint32_t size = sizes[(entry_ends_.size() - 1) % sizes.size()];
  const bool begins_entry = entry_ends_.back() == extents_.size();
  const uint32_t offset = begins_entry ? 0 : extents_.back().offset + extents_.back().bytes;
  bytes = std::min<uint64_t>(bytes, size - offset);
  extents_.push_back({address, block_id, offset, static_cast<uint32_t>(bytes)});
  if (offset + bytes == size) entry_ends_.push_back(extents_.size());
}

void GrantedBlocks::append_segments(uint32_t begin, uint32_t end,
                                    std::vector<Segment>& segments) const {
  auto end_of = [](const auto& each) { return each.offset + each.bytes; };
  const auto& all = gather_->pieces;
  const std::span pieces(std::ranges::upper_bound(all, begin, {}, end_of),
                         std::ranges::lower_bound(all, end, {}, &Gather::Piece::offset));
  if (pieces.empty()) return;
  const bool uncut = pieces.front().offset >= begin && end_of(pieces.back()) <= end;
  const size_t entries = gather_->entry_bytes.size();
  for (size_t first = 0; first + entries < entry_ends_.size(); first += entries) {
    // Other splits can give thousands of pieces to a block, and its entries are mostly unbroken.
    if (entry_ends_[first + entries] - entry_ends_[first] == entries && uncut) {
      const Segment* extents = &extents_[entry_ends_[first]];
      segments.resize(segments.size() + pieces.size());
      std::ranges::transform(pieces, segments.end() - pieces.size(), [&](const auto& piece) {
        return Segment{extents[piece.entry].address + piece.entry_offset, extents->block_id,
                       piece.offset, piece.bytes};
      });
      continue;
    }
    for (const Gather::Piece& piece : pieces) {
      uint32_t offset = std::max(piece.offset, begin);
      const uint32_t stop = std::min(end_of(piece), end);
      uint32_t from = piece.entry_offset + (offset - piece.offset);
      auto extent = std::ranges::upper_bound(&extents_[entry_ends_[first + piece.entry]],
                                             &extents_[entry_ends_[first + piece.entry + 1] - 1],
                                             from, {}, end_of);
      for (uint32_t bytes; offset < stop; offset += bytes, from += bytes, ++extent) {
        bytes = std::min(stop - offset, end_of(*extent) - from);
        segments.push_back(
            {extent->address + (from - extent->offset), extent->block_id, offset, bytes});
      }
    }
  }
}

}  // namespace ucmd
