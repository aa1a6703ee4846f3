// Reductions and prefix sums along the middle axis of a contiguous [outer, length, inner] array.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

enum class ReduceOp : int { kSum, kMax, kMin, kBitAnd, kBitOr, kBitXor };

// The axis is cut into chunks of equal length, but for a shorter last one, so that a long axis can fill the GPU.
struct Axis {
  int64_t outer, length, inner, chunks;
};

// `out` is [outer, chunks, inner]: of any float type for float input, else int32 or int64.
cudaError_t reduce_axis(Array x, Array out, Axis axis, ReduceOp op, cudaStream_t stream);

// `out` has x's shape. With several chunks, `chunk_sums` is this same prefix sum over the chunks' totals,
// [outer, chunks, inner] in fp32 or int64.
cudaError_t cumsum_axis(Array x, Array chunk_sums, Array out, Axis axis, bool reverse, cudaStream_t stream);

}  // namespace fastpatch
