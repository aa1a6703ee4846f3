// What joins a sublayer to the residual stream in training: sum = residual + dropout(update + update_bias), and
// then perhaps a norm of the sum. Each operand has its own dtype, as under autocast.
//
// All are contiguous and start on 16 bytes. The width is a multiple of eight, up to kMaxResidualWidth.
#pragma once

#include "common/dropout.h"
#include "kernels/axis/column_sums.h"

namespace fastpatch {

constexpr int kMaxResidualWidth = 4096;

// What both directions need.
struct ResidualSettings {
  int64_t rows;
  int width;
  DropoutParams dropout;
  Array weight;  // optional
  float eps, weight_offset;
  bool center;
};

struct ResidualForward {
  Array residual, update, update_bias, bias;  // All but the residual are optional.
  DType rounding;                             // of the normalised value, before it meets the weight
  Array sum;
  Array normed, rounded;  // The norm's result, twice. Without the first there is no norm; the second is optional.
};

// Each member is the gradient of the one with its name above, but for `kept_sum`. Any may be absent.
struct ResidualBackward {
  Array kept_sum;  // the forward's sum, if there is a norm
  Array sum, normed, rounded;
  Array residual, update;
  ColumnTotals vectors;  // of update_bias, weight and bias
  float* partials;       // [residual_parts(), kMaxSummed, width], if any vector is wanted
};

cudaError_t residual_forward(const ResidualSettings& settings, const ResidualForward& arrays, cudaStream_t stream);

int residual_parts(int64_t rows, int width);

cudaError_t residual_backward(const ResidualSettings& settings, const ResidualBackward& grads, cudaStream_t stream);

}  // namespace fastpatch
