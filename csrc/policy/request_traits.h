#pragma once

#include <span>
#include <vector>

#include "policy/policy.h"
#include "policy/runs.h"

namespace ucmd {

// Consecutive blocks of a request that come from one run, or that are all unknown.
struct RunSlice {
  RunId run;  // Or kNone.
  uint32_t blocks = 0;
  uint32_t resident = 0;
  bool continued = false;  // The request has the whole prompt of the run's request.
};

// Consecutive blocks of a request that will form one run.
struct Part {
  Traits traits;
  uint32_t blocks;
  bool ends_prompt = false;
};

// Classes that grow by half an octave.
uint8_t size_class(uint64_t count);

// Works out from where a request's blocks were last seen whether it is the next turn of a
// conversation and which of its blocks are shared, and divides it into parts accordingly.
void divide_request(const Stretch& stretch, Runs& runs, std::span<RunSlice> segments,
                    std::vector<Part>& parts);

}  // namespace ucmd
