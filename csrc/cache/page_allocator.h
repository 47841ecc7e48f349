#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace ucmd {

// Adjacent pages.
struct Extent {
  uint32_t first = 0;
  uint32_t count = 0;
  bool operator==(const Extent&) const = default;
};

// Hands out fixed-size pages. An entry may take several extents, so every free page is usable.
class PageAllocator {
 public:
  explicit PageAllocator(uint32_t pages);

  uint32_t total_pages() const { return total_; }
  uint32_t free_pages() const { return free_; }
  uint32_t used_pages() const { return total_ - free_ + stranded_pages(); }
  // Those past the end that were in use when it shrank, and have not been given back.
  uint32_t stranded_pages() const { return extent_ - total_ - withheld_pages_; }
  // Grows whenever pages are given back.
  uint64_t releases() const { return releases_; }
  void set_total(uint32_t pages);

  // Whether that many of the largest holes have these pages between them.
  bool fits(uint64_t pages, size_t pieces) const;
  // The free extents that end after this page, in order, and no more than `most`.
  std::vector<Extent> holes_after(uint32_t page, size_t most) const;

  // Takes `wanted` pages from the smallest hole that has them, or else the whole of the largest
  // hole. At least one page must be free.
  Extent take(uint32_t wanted);
  // Makes the next takes, of this many pages in all, choose their holes as one take would. So they
  // lie side by side, and a drive moves them in few requests.
  void begin_run(uint32_t pages) { run_ = {pages}; }
  // Takes these very pages, or returns false if one of them is not free.
  bool take_exactly(Extent extent);
  // The first run of free pages from this page on. It is empty, and past all pages, if there is
  // none.
  Extent free_from(uint32_t page) const;
  void give_back(Extent extent);

 private:
  using Holes = std::map<uint32_t, uint32_t>;  // End page to count: taking keeps the end.
  struct Run {
    uint32_t pages_left = 0;
    uint32_t hole_end = 0;
  };

  void add_hole(Extent extent);
  void resize(Holes::iterator hole, uint32_t count);

  uint32_t total_ = 0;
  uint32_t extent_ = 0;  // The most that `total_` has been since no page was stranded.
  uint32_t free_ = 0;
  uint64_t releases_ = 0;
  Run run_;
  Holes by_end_;
  Holes withheld_;  // Free, but past the end.
  uint32_t withheld_pages_ = 0;
  std::set<std::pair<uint32_t, uint32_t>> by_size_;  // (count, end page)
};

}  // namespace ucmd
