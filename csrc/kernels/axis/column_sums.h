// The sums of a matrix's columns, as the gradients of biases and of norms' weights need them.
//
// Blocks write partial sums, which a second launch adds up in a fixed order. So runs repeat exactly.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kMaxSummed = 3;

// Where the sums of up to kMaxSummed matrices go, which lie side by side. An absent vector's matrix is not read.
struct ColumnTotals {
  Array vectors[kMaxSummed];
  int width;  // of each, a multiple of eight
};

// How many rows of partial sums a matrix of this size needs. With 1, it needs none.
int column_sum_parts(int64_t rows, int width);

// `x` has rows that start on 16 bytes, and `partials` is [parts, width].
cudaError_t column_sums(Array x, int64_t rows, int64_t stride, float* partials, int parts, Array out, int width,
                        cudaStream_t stream);

// `partials` is [parts, count, width], for the first `count` of the vectors.
cudaError_t add_up_partials(float* partials, int parts, int count, const ColumnTotals& totals, cudaStream_t stream);

}  // namespace fastpatch
