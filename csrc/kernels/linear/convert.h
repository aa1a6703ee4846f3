// Brings the operands of a product, and sums of its gradients, into their dtypes. All are contiguous, and start on 16
// bytes.
#pragma once

#include "kernels/linear/weights.h"

namespace fastpatch {

constexpr int kMostCasts = 7;

struct Cast {
  Array source, target;
  int64_t count;
};

struct CastParams {
  Cast casts[kMostCasts];  // the unused ones have a count of 0
};

cudaError_t casts(const CastParams& params, cudaStream_t stream);

// out = a + b, each in its own dtype.
cudaError_t add(Array a, Array b, Array out, int64_t count, cudaStream_t stream);

// Writes a packed weight as a plain [outputs, inputs] matrix.
cudaError_t unpack(const Element& element, const PackedWeight& weight, Array out, int outputs, int inputs,
                   cudaStream_t stream);

}  // namespace fastpatch
