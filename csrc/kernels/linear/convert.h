// Brings the operands of a product, and sums of its gradients, into their dtypes. All are contiguous, and start on 16
// bytes.
#pragma once

#include "common/dtype.h"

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

// As FourBit in ops/linear/weights.py. With `nested_code`, the `scales` are bytes, and otherwise floats.
struct FourBitMatrix {
  const uint8_t* data;
  int64_t count;  // of its weights, a multiple of 32
  float code[16];
  int block_size;
  const void* scales;
  const float *nested_code, *nested_scales, *nested_offset;
};

cudaError_t unpack_four_bit(const FourBitMatrix& matrix, Array out, cudaStream_t stream);

}  // namespace fastpatch
