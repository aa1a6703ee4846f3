// The cross-entropy's two passes over the logits, and the scaling of a gradient that was computed early.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

struct LogitRows {
  Array logits;           // [rows, columns], with dense rows at any alignment
  const int64_t* target;  // [rows]
  float* summary;         // [3, rows]: the peak, the sum of exp(logit - peak), and the target's log-probability
  void* out;              // like the logits, but each row starts on 16 bytes, and has room to end on them
  int64_t rows, stride, out_stride;
  int columns;
};

// Writes the summary, and copies the logits to `out` unless that is null. A target out of range counts as a logit of 0.
cudaError_t summarize_logits(const LogitRows& params, cudaStream_t stream);

// out = (one_hot(target) - softmax) * the row's scale, which may overwrite the logits.
cudaError_t logit_gradient(const LogitRows& params, const float* scales, int64_t scale_stride, cudaStream_t stream);

// x *= *scale, for `count` values that start on 16 bytes and fill a multiple of 16.
cudaError_t scale_gradient(Array x, int64_t count, const float* scale, cudaStream_t stream);

}  // namespace fastpatch
