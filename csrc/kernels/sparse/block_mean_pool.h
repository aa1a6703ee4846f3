// The mean of each block of tokens, and its gradient.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

struct PoolParams {
  Array tokens;  // [batch, length, heads, head_size], strided but for the last axis
  int64_t batch_stride, token_stride, head_stride;
  Array pooled;         // [batch, heads, blocks, head_size]
  Array mean;           // [batch, heads, head_size], optional
  const uint8_t* mask;  // [batch, length], optional
  int64_t batch, length, heads, head_size, block_size;
};

// Reads `tokens` and writes `pooled`.
cudaError_t block_mean_pool(const PoolParams& params, cudaStream_t stream);

// Reads the gradient in `pooled` and writes the gradient in `tokens`.
cudaError_t block_mean_pool_backward(const PoolParams& params, cudaStream_t stream);

}  // namespace fastpatch
