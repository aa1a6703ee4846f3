// Makes the next beams out of each prompt's candidates, and sums the step up for the host.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

// All arrays but `text` are contiguous.
struct BeamParams {
  const float* scores;     // [prompts, count]
  const int64_t* indices;  // [prompts, count]: beam * tokens + token
  const int64_t* text;     // [prompts * beams, length]
  int64_t text_stride;
  const int64_t* ends;   // [end_count]
  const int64_t* stops;  // [prompts, count], or null
  int64_t* next_text;    // [prompts * beams, length + 1]
  float* beam_scores;    // [prompts, beams]
  int64_t* parents;      // [prompts * beams]
  float* summary;        // [prompts, 5, count]
  int prompts, beams, count, length, end_count, tokens;
};

cudaError_t advance_beams(const BeamParams& params, cudaStream_t stream);

}  // namespace fastpatch
