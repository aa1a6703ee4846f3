// An MLP's hidden units in training: dropout(activation(gate + bias) * up), and their gradients.
//
// The width is a multiple of eight, rows start on 16 bytes, and all but `gate` and `up` are contiguous.
#pragma once

#include "common/dropout.h"
#include "kernels/activation/gated_activation.h"

namespace fastpatch {

struct HiddenUnits {
  GatedParams gated;
  Array bias;  // optional, of any dtype
  DropoutParams dropout;
  void* out;  // only in the forward pass
};

struct HiddenGradients {
  const void* out;
  void *gate, *up;
  Array bias;       // optional
  float* partials;  // [hidden_unit_parts(), width], with `bias`
};

cudaError_t hidden_units(const HiddenUnits& units, cudaStream_t stream);

int hidden_unit_parts(int64_t rows, int width);

cudaError_t hidden_units_backward(const HiddenUnits& units, const HiddenGradients& grads, cudaStream_t stream);

}  // namespace fastpatch
