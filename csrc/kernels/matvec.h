// A linear layer on a few rows, which is bound by reading its weight.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

// All contiguous, in one half type. Rows of `x` and `weight` start on 16 bytes.
struct MatvecParams {
  Array x;       // [rows, inputs], at most 8 rows
  Array weight;  // [outputs, inputs]. It is read before earlier kernels end, so none of those in flight may write it.
  Array bias;    // [outputs], optional
  Array out;     // [rows, outputs]
  int rows, inputs, outputs;
};

cudaError_t matvec(const MatvecParams& params, cudaStream_t stream);

}  // namespace fastpatch
