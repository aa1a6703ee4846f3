// Attention for one query in each head. Hidden keys are never used, and long rows are split among blocks.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"
#include "kernels/attention/pages.h"

namespace fastpatch {

// RoPE for the queries and the new keys, after an RMS norm of each head if `normalizes`.
struct DecodeRotation {
  const void *cos, *sin;  // [batch, rotated]; null for no rotation
  int64_t table_stride;
  int rotated;  // a multiple of 16
  bool interleaved, normalizes, rounds_before_weight;
  const void *q_weight, *k_weight;        // optional; without them, pass an offset of 1
  float eps, weight_offset, per_feature;  // the last is 1 / head_size
  void *q_out, *k_out;                    // contiguous
};

// The step's own token, which the launch puts into the cache and attends to. The cache's k and v have equal strides.
struct NewToken {
  HeadArray k, v;
  const int64_t* position;  // null if the cache holds it already. In pages, it is each row's last.
};

struct DecodePlan {
  int warps, splits;
  bool is_cluster;  // a row's splits then merge in shared memory, and need neither scratch nor a second launch
};

// All floating-point operands are of `dtype`.
struct DecodeAttentionParams {
  HeadArray q, k, v;
  void* out;  // [batch, heads, head_size]; zeros for a query that sees no key
  DType dtype;
  int batch, heads, kv_heads, keys;
  int rows_per_key;         // so many neighbouring rows of the batch read one row of k and v; 1 with a new token
  int head_size;            // a multiple of 8, up to 256
  float scale, softcap;     // a score becomes softcap * tanh(score / softcap), unless that is 0
  const uint8_t* key_mask;  // optional [batch, keys]
  int64_t mask_stride;
  HeadArray bias;     // optional [batch, heads, 1, keys], at any alignment
  const void* sinks;  // optional [heads]: one more score in each softmax, which has no value
  BlockLists lists;   // optional [batch, kv_heads]
  // With pages, k and v give offsets within a page, and each row has its own count of keys. Those are the last ones of
  // the mask and the bias. No running kernel may write the table.
  PageTable pages;
  DecodeRotation rotation;
  NewToken token;
  // No kernel that may still be running writes k, v, the sinks or the norms' weights, so they are read before the wait.
  bool is_settled;
  DecodePlan plan;
  void* scratch;
};

// Each needs only the dtype, the sizes and the pages; the second also the plan.
DecodePlan plan_decode_attention(const DecodeAttentionParams& params, bool is_portable);
int64_t decode_attention_scratch_bytes(const DecodeAttentionParams& params);

cudaError_t decode_attention(const DecodeAttentionParams& params, cudaStream_t stream);

}  // namespace fastpatch
