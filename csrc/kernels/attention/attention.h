// Flash attention: softmax(scale * q k^T + bias) v, without ever holding the scores.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"

namespace fastpatch {

// A key mask as kernels read it. Each batch row holds its first real key, one past its last, two unused words, and
// then a bit for each key, padded with zeros to a multiple of 128.
constexpr int kKeyMaskHeader = 4;
__host__ __device__ constexpr int key_mask_words(int keys) { return kKeyMaskHeader + (keys + 127) / 128 * 4; }
cudaError_t pack_key_mask(const uint8_t* mask, uint32_t* packed, int batch, int keys, cudaStream_t stream);

constexpr int kDropoutLevels = 1 << 15;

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
  const int64_t* seed;     // of the dropout; null for none
  int dropped_levels;      // its rate, in units of 1 / kDropoutLevels
  BlockLists lists;        // optional [batch, heads, tiles], for causal attention without bias or dropout
  unsigned* tile_counter;  // optional scratch space, by which blocks share out tiles of unequal length
  int section_heads;       // set by attention()
};

// Takes the wgmma path on Hopper, unless `portable` or with dropout.
cudaError_t attention(AttentionParams params, bool portable, cudaStream_t stream);

cudaError_t attention_mma(const AttentionParams& params, cudaStream_t stream);
cudaError_t attention_wgmma(const AttentionParams& params, cudaStream_t stream);

constexpr int kBackwardTile = 64;

struct QueryStatistics {
  float log2_sum;   // of its exponentials
  float mean_grad;  // of its weights' gradients, by weight
};

// The forward pass's operands and results, with a head size up to 128 and no lists.
struct AttentionBackwardParams : AttentionParams {
  HeadArray grad_out;
  const float* grad_log_sum_exp;     // optional
  QueryStatistics* statistics;       // scratch space, [batch, heads, queries rounded up to whole tiles]
  HeadArray grad_q, grad_k, grad_v;  // each with `heads` heads: the caller sums over a group
  float* grad_bias;                  // optional [batch, query tiles, heads, 2 * bias_radius + 1], for the caller to sum
};

cudaError_t attention_backward(AttentionBackwardParams params, cudaStream_t stream);

}  // namespace fastpatch
