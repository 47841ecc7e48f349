#pragma once

#include <unordered_map>

#include "client/transfer.h"

namespace ucmd {

// Says which of a queue's waiting transfers a later one may not pass:
//
// - A load follows those that write any of the same blocks of the tensors.
// - A store follows one that has yet to store its parent, or its blocks would be unreachable.
// - A durable store follows the durable ones, which wait for the same drives.
class Precedence {
 public:
  // What later transfers know of a waiting one.
  struct Standing {
    size_t in_place = 0;
    bool ended = false;
  };
  // Met once the transfer has ended, or has its block at `position` in place.
  struct Condition {
    std::shared_ptr<const Standing> standing;
    size_t position;

    bool met() const { return standing->ended || standing->in_place > position; }
  };

  std::vector<Condition> conditions_for(const Transfer::Order& order) const;
  std::shared_ptr<Standing> add(const Transfer::Order& order);
  void remove(const Transfer::Order& order, Standing& standing);

 private:
  // The last waiting transfer to have each mark. It follows the earlier ones itself.
  std::unordered_map<uint64_t, Condition> last_;
};

}  // namespace ucmd
