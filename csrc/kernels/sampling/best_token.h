// The token with the highest logit in each row, or with noise the one that a draw from the whole softmax gives.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kBestTokenSlice = 4096;  // the tokens that one block searches

struct BestTokenParams {
  Array logits;  // [rows, tokens]
  int64_t stride;
  const float* noise;  // optional, contiguous [rows, tokens], exponentially distributed
  float inverse_temperature;
  uint64_t* winners;  // scratch, [rows, slices]
  int64_t* out;       // [rows]. With noise it is -1 unless the row's largest logit is finite and none is NaN.
  int rows, tokens, slices;
};

cudaError_t best_token(const BestTokenParams& params, cudaStream_t stream);

}  // namespace fastpatch
