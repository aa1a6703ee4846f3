// The best few sums of a beam's score and a token's, for each prompt.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kCandidateSlice = 4096;  // the tokens that one block searches

// All arrays are contiguous.
struct CandidateParams {
  const float* scores;       // [prompts * beams, tokens]
  const float* beam_scores;  // [prompts, beams]
  uint64_t* shortlists;      // scratch, [prompts, beams, slices, count]
  float* values;             // [prompts, count], best first
  int64_t* indices;          // [prompts, count]: beam * tokens + token
  int prompts, beams, tokens, slices, count;
};

cudaError_t top_candidates(const CandidateParams& params, cudaStream_t stream);

}  // namespace fastpatch
