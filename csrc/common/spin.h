#pragma once

#include "common/waiting.h"

namespace ucmd {

// A short busy wait, which comes before a sleep.
//
// It yields, since the thread that it waits for may be on this very core. But a busy third thread
// would then keep the core for milliseconds, while a sleeper gets it back when it is woken. So
// after such a yield, this thread's next waits sleep at once.
class Spin {
 public:
  explicit Spin(Duration longest);

  // Returns false, at once, when it is time to sleep.
  bool step();
  bool is_skipped() const { return end_ == Time(); }

 private:
  Time end_;
};

}  // namespace ucmd
