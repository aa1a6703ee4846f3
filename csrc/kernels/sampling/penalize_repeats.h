// Copies scores to fp32, and penalises or bans the tokens that would repeat an n-gram.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

struct RepeatParams {
  Array scores;  // [rows, tokens]
  int64_t scores_stride;
  const int64_t* text;  // [rows, length], with length >= size - 1
  int64_t text_stride;
  const int64_t* ngrams;  // [rows / rows_per_group, count, size]
  int64_t group_stride, ngram_stride, token_stride;
  const int64_t* starts;  // [rows], or null: the first n-gram that counts
  float* out;             // contiguous [rows, tokens]
  int rows, tokens, length, rows_per_group, count, size;
  bool bans;
  float penalty, inverse_penalty;
};

cudaError_t penalize_repeats(const RepeatParams& params, cudaStream_t stream);

}  // namespace fastpatch
