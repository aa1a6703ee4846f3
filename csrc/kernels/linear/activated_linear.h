// activation(x weight^T + bias) for many rows, on Hopper.
#pragma once

#include <cuda_runtime.h>

#include "common/activation.h"
#include "common/dtype.h"

namespace fastpatch {

// All are contiguous, in one half type, and start on 16 bytes. `depth` and `columns` are multiples of 8.
struct ActivatedLinearParams {
  void *x, *weight, *bias;  // [rows, depth], [columns, depth], and optional [columns]
  void* out;                // [rows, columns]
  DType dtype;
  int rows, columns, depth;
  Activation activation;
};

cudaError_t activated_linear(const ActivatedLinearParams& params, cudaStream_t stream);

}  // namespace fastpatch
