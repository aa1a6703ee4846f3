// Swaps the last two axes of a contiguous [batch, rows, columns] array in a half type.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kTaps = 9;  // of a 3 x 3 convolution, whose weight has so many columns

// The rows are a multiple of 8. So are the columns, unless they are kTaps and nothing is added.
struct TransposeParams {
  Array x, out;
  Array bias;      // [columns], optional
  Array residual;  // laid out as `out` is, optional
  int64_t batch;
  int rows, columns;
};

cudaError_t transpose(const TransposeParams& params, cudaStream_t stream);

}  // namespace fastpatch
