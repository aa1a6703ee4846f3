// Draws a token from half-precision logits under temperature, top-k, top-p and min-p, without sorting them.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kLevels = 1 << 16;  // the values of a half type

struct SampleParams {
  Array logits;  // [rows, tokens]
  int64_t stride;
  const float* noise;  // contiguous [rows, tokens], exponentially distributed
  int* counts;         // scratch, [rows, kLevels] of zeros
  int64_t* out;        // [rows]; -1 unless the row's largest logit is finite and none is NaN
  int rows, tokens;
  float inverse_temperature;
  int top_k;           // at most `tokens`
  float dropped_mass;  // 1 - top_p
  float min_p;
};

cudaError_t sample(const SampleParams& params, cudaStream_t stream);

}  // namespace fastpatch
