// The cross-entropy's two passes over some of the logits' columns.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

struct LogitColumns {
  Array logits;           // contiguous [rows, columns]
  const int64_t* target;  // [rows], among all the columns
  int64_t rows, first_column;
  int columns;
};

// `summary` is [3, rows]: the peak, the sum of exp(logit - peak), and the target's logit, or 0 if it is not here.
cudaError_t summarize_logits(const LogitColumns& params, float* summary, cudaStream_t stream);

// grad = (softmax - one_hot(target)) * *scale. `whole` is [2, rows]: the peak and the sum over all the columns.
cudaError_t logit_gradient(const LogitColumns& params, const float* whole, const float* scale, void* grad,
                           cudaStream_t stream);

}  // namespace fastpatch
