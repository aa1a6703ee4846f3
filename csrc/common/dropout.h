// One use of dropout, as the host describes it.
#pragma once

#include <cstdint>

namespace fastpatch {

constexpr int kDropoutLevels = 1 << 15;

struct DropoutParams {
  const int64_t* seed = nullptr;
  int site = 0;            // Uses that share a seed differ in this.
  int dropped_levels = 0;  // the rate, in units of 1 / kDropoutLevels
};

}  // namespace fastpatch
