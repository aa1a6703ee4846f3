// RMS norm and layer norm over rows, alone or fused with a residual add or a gate.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"

namespace fastpatch {

// What happens to the second input, `other`.
enum class NormFusion : int {
  kNone,
  kAddBefore,   // norm(x + other); the sum may be an output too
  kAddAfter,    // norm(x) + other
  kGateBefore,  // norm(x * activation(other))
  kGateAfter,   // norm(x) * activation(other)
};

struct NormInputs {
  Array x, other;  // [rows, width] of one dtype, with strided rows
  int64_t x_stride, other_stride;
  Array weight, bias;  // [width], optional
  int64_t rows, width;
  float per_column;  // 1 / width
  float eps, weight_offset;
  bool center;  // subtract the mean; with no fusion but kAddBefore, and that only forward
  bool clamp;   // saturate at fp16's largest value
  NormFusion fusion;
  Activation gate;  // kSilu or kSigmoid
};

// Outputs are contiguous. The normalised value is rounded to `rounding` before it meets the weight.
cudaError_t norm(const NormInputs& inputs, DType rounding, Array out, Array sum, cudaStream_t stream);

struct NormGradients {
  Array out;       // incoming, contiguous
  Array x, other;  // outgoing, contiguous, in x's dtype; `other` only for a gate
  // [partial_rows, width] each, or null. Their column sums are the gradients: no atomics, so runs repeat exactly.
  float *weight_partials, *bias_partials;
  int64_t partial_rows;
};

// Depends on the shape, the dtypes and the fusion alone.
int64_t norm_partial_rows(const NormInputs& inputs, Array grad_out);

// For kAddBefore, `x` is the sum and `other` is the sum's incoming gradient. kAddAfter needs only kNone.
cudaError_t norm_backward(const NormInputs& inputs, const NormGradients& gradients, cudaStream_t stream);

}  // namespace fastpatch
