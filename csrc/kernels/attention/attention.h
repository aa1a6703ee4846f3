// Flash attention: softmax(scale * q k^T + bias) v, without ever holding the scores.
#pragma once

#include "common/dropout.h"
#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"

namespace fastpatch {

// A mask as kernels read it, with a row for each query or one for all. Each batch entry starts with the range of keys
// that each kMaskGroup rows see, as a first key and one past the last. Then each row has four words for each 128 keys.
// Word t holds the keys that lane 4g + t has in its accumulators: bit 2j + e is key 8j + 2t + e.
constexpr int kMaskGroup = 64;
__host__ __device__ constexpr int mask_groups(int rows) { return (rows + kMaskGroup - 1) / kMaskGroup; }
__host__ __device__ constexpr int mask_header_words(int rows) { return (mask_groups(rows) + 1) / 2 * 4; }
__host__ __device__ constexpr int mask_row_words(int keys) { return (keys + 127) / 128 * 4; }
__host__ __device__ constexpr int64_t mask_words(int rows, int keys) {
  return mask_header_words(rows) + int64_t(rows) * mask_row_words(keys);
}

struct BoolMask {
  const uint8_t* data;  // [batch, rows, keys]
  int64_t batch_stride, row_stride;
  int batch, rows, keys;
};

cudaError_t pack_mask(const BoolMask& mask, uint32_t* packed, cudaStream_t stream);

struct alignas(8) KeyRange {
  int first, end;
};

constexpr int kTextTile = 128;

// Up to kTextTile tokens of one text.
struct alignas(16) TextTileEntry {
  int start, length;  // of the text
  int first_token;    // counted from the text's start
  int rounded_start;  // where the text would start if each filled whole tiles
};

// Texts that are packed into one axis of queries and keys.
struct Texts {
  const KeyRange* ranges;  // for each query, inside its text and not empty; neither end ever decreases
  const TextTileEntry* tiles;
  int count;  // of the tiles
};

struct AttentionParams {
  HeadArray q, k, v, out;
  DType dtype;         // fp32 only with heads of up to 128, and no lists, dropout or backward pass
  float* log_sum_exp;  // [batch, heads, queries]; -inf, beside an output of zeros, for a query that sees no key
  int batch, heads, kv_heads, queries, keys;
  int head_size;  // a multiple of 8, up to 256
  float scale;    // positive
  // The last query stands at the last key. A causal query sees the keys up to its own position.
  bool causal;
  const uint32_t* mask;  // optional, packed
  int mask_rows;         // `queries`, or 1, which lists need
  // Optional [heads, 2 * bias_radius + 1], by key position minus query position. Its ends serve all greater distances.
  Array bias;
  int bias_radius;
  const int64_t* seed;     // of the dropout; null for none
  int dropped_levels;      // its rate, in units of 1 / kDropoutLevels
  BlockLists lists;        // optional [batch, heads, tiles], for attention without bias or dropout
  unsigned* tile_counter;  // optional scratch space, by which blocks share out tiles of unequal length
  // Optional, for a batch of one without `causal`, a mask, a bias or lists. Each array's batch_stride is then
  // its token_stride.
  Texts texts = {};
  int section_heads;  // set by attention()
};

// Takes the wgmma path on Hopper, unless `portable`, in fp32 or with dropout.
cudaError_t attention(AttentionParams params, bool portable, cudaStream_t stream);

cudaError_t attention_mma(const AttentionParams& params, cudaStream_t stream);
cudaError_t attention_wgmma(const AttentionParams& params, cudaStream_t stream);

constexpr int kBackwardTile = 64;

// Of two queries. In memory, those are neighbours.
struct alignas(16) QueryStatistics {
  float log2_sum[2];   // of a query's exponentials
  float mean_grad[2];  // of its weights' gradients, by weight
};

// The forward pass's operands and results, without lists.
struct AttentionBackwardParams : AttentionParams {
  HeadArray grad_out;
  const float* grad_log_sum_exp;  // optional
  HeadArray grad_q, grad_k, grad_v;
  int grad_kv_heads;  // from kv_heads to heads; the caller sums those that belong to one head of k and v
  float* grad_bias;   // optional [batch, query tiles, heads, 2 * bias_radius + 1], for the caller to sum
  // Scratch space, [batch, heads, queries / 2] with each row or text in whole tiles of kTextTile.
  QueryStatistics* statistics;
  void* transposed;  // scratch space, for a KeyRange for each key of the texts, or for a mask with a row for each key
};

// For a head size up to 128, with grad_kv_heads equal to heads.
cudaError_t attention_backward_mma(AttentionBackwardParams params, cudaStream_t stream);
// For Hopper. It takes no bias, and needs a tile_counter.
cudaError_t attention_backward_wgmma(AttentionBackwardParams params, cudaStream_t stream);

}  // namespace fastpatch
