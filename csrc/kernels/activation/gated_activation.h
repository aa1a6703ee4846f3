// activation(gate) * up, or the activation alone, and their gradients.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"

namespace fastpatch {

// [rows, width] with strided rows, so that two halves of one merged projection need no copy.
struct RowArray {
  Array array;
  int64_t stride = 0;
};

struct GatedParams {
  RowArray gate, up;  // of one dtype, as all else is; `up` is optional
  int64_t rows, width;
  Activation activation;
};

cudaError_t gated_activation(const GatedParams& params, RowArray out, cudaStream_t stream);

cudaError_t gated_activation_backward(const GatedParams& params, RowArray grad_out, RowArray grad_gate,
                                      RowArray grad_up, cudaStream_t stream);

}  // namespace fastpatch
