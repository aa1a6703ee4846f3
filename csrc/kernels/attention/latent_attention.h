// Attention of one query in each head on a latent cache, whose entries are all heads' keys and their values too.
#pragma once

#include <cuda_runtime.h>

#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

// Two [batch, 1, count, size] arrays that are read side by side. Each size is a multiple of 16.
struct LatentRows {
  HeadArray latent, rotary;
};

struct LatentAttentionParams {
  LatentRows queries, keys;  // The heads take the place of the queries' tokens.
  const bool* key_mask;      // [batch, key_count] with dense rows, or null
  int64_t mask_stride;
  float* partials;  // [batch, heads, splits, latent_size]
  float* log_sums;  // [batch, heads, splits], to base 2
  void* out;        // [batch, heads, latent_size]
  int batch, heads, key_count;
  int latent_size, rotary_size;  // at most 512, and at most 576 together
  int splits;                    // the blocks that share a row's keys, at most 128
  float scale;
  DType dtype;  // a half type
};

cudaError_t latent_attention(const LatentAttentionParams& params, cudaStream_t stream);

}  // namespace fastpatch
