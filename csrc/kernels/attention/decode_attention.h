// Attention for one query in each head. Hidden keys are never read, and long rows are split among blocks.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"

namespace fastpatch {

struct DecodeAttentionParams {
  HeadArray q, k, v;
  void* out;    // [batch, heads, head_size]; zeros for a query that sees no key
  DType dtype;  // fp16 or bf16
  int batch, heads, kv_heads, keys;
  int head_size;  // a multiple of 8, up to 256
  float scale;
  const uint8_t* key_mask;  // [batch, keys]
  int64_t mask_stride;
  HeadArray bias;    // optional [batch, heads, 1, keys] in `dtype`, at any alignment
  BlockLists lists;  // optional [batch, kv_heads]
  int splits;
  float* partial;  // scratch for several splits: [batch, heads, splits, head_size + 1], the log-sum-exp last
};

int decode_attention_splits(int batch, int heads, int kv_heads, int keys, int head_size);
cudaError_t decode_attention(const DecodeAttentionParams& params, cudaStream_t stream);

}  // namespace fastpatch
