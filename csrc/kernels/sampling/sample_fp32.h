// Draws a token from fp32 logits under temperature, top-k, top-p and min-p, without sorting them.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kColumns = 1024;  // a row of logits is read as a matrix this wide

struct SampleFp32Params {
  const float* logits;  // [rows, tokens], with fewer than 2^23 tokens
  int64_t stride;
  const float* noise;  // contiguous [rows, tokens], exponentially distributed
  uint32_t* maxima;    // scratch, [rows, kColumns]
  int64_t* out;        // [rows]; -1 unless the row's largest logit is finite and none is NaN
  int rows, tokens;
  float inverse_temperature;
  int top_k;           // at most `tokens`
  float dropped_mass;  // 1 - top_p
  float min_p;
};

cudaError_t sample_fp32(const SampleFp32Params& params, cudaStream_t stream);

}  // namespace fastpatch
