// Flash attention: softmax(scale * q k^T + bias) v, without ever holding the scores.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/block_list.h"

namespace fastpatch {

// A key mask as kernels read it. Each batch row holds its first real key, one past its last, two unused words, and
// then a bit for each key, padded with zeros to a multiple of 128.
constexpr int kKeyMaskHeader = 4;
__host__ __device__ constexpr int key_mask_words(int keys) { return kKeyMaskHeader + (keys + 127) / 128 * 4; }
cudaError_t pack_key_mask(const uint8_t* mask, uint32_t* packed, int batch, int keys, cudaStream_t stream);

struct AttentionParams {
  HeadArray q, k, v, out;
  DType dtype;         // fp16 or bf16
  float* log_sum_exp;  // [batch, heads, queries]; -inf, beside an output of zeros, for a query that sees no key
  int batch, heads, kv_heads, queries, keys;
  int head_size;  // a multiple of 8, up to 256
  float scale;    // positive
  // The last query stands at the last key. A causal query sees the keys up to its own position.
  bool causal;
  const uint32_t* key_mask;  // optional
  // Optional [heads, 2 * bias_radius + 1], by key position minus query position. Its ends serve all greater distances.
  Array bias;
  int bias_radius;
  BlockLists lists;   // optional [batch, heads, tiles], for causal attention without a bias
  int section_heads;  // set by attention()
};

// Takes the wgmma path on Hopper, unless `portable`.
cudaError_t attention(AttentionParams params, bool portable, cudaStream_t stream);

cudaError_t attention_mma(const AttentionParams& params, cudaStream_t stream);
cudaError_t attention_wgmma(const AttentionParams& params, cudaStream_t stream);

}  // namespace fastpatch
