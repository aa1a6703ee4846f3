// Chooses the blocks of keys that attention visits, from the means of groups of keys.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"

namespace fastpatch {

constexpr int kKeyGroup = 8, kQueryGroup = 16;  // tokens in one mean
constexpr int kDenseQueries = 32;               // at the end of a causal text. A tile that holds any skips nothing.
constexpr int kDenseSteps = 32;                 // from a decode step that skips less than scoring reads

struct SelectionParams {
  HeadArray q;          // prefill: the means of groups of queries; decode: the one query
  HeadArray summaries;  // the means of groups of keys
  DType dtype;          // fp16 or bf16
  int batch, heads, kv_heads, queries, keys;
  int head_size;  // a multiple of 8, up to 256
  float scale, threshold, max_density;
  BlockLists lists;  // prefill: [batch, heads, tiles]; decode: [batch, kv_heads]
  int64_t* tally;    // optional: the blocks that are kept, and those visible, are added to it

  // Prefill.
  bool causal;                  // if not, there are as many queries as keys
  const uint32_t* packed_mask;  // optional

  // Decode.
  HeadArray k;
  const uint8_t* key_mask;
  int64_t mask_stride;
  const int64_t* position;  // of the query. If it is the last of its group, that is summarised.
  int fewest_keys;          // with fewer, all blocks are kept and none is tallied
  int64_t* dense_until;     // optional [batch, kv_heads]: before this position, a list takes all blocks unscored
  float* scores;            // scratch, [batch, heads, lists.room()]

  __host__ __device__ int tiles() const { return (queries + kListQueries - 1) / kListQueries; }
};

// Leaves each block's share of a tile's attention, as a float, in the room of the tile's list; -1 if all is padding.
cudaError_t score_for_prefill(const SelectionParams& params, cudaStream_t stream);
// Fills `scores` with the log-sum-exp of each block up to the query's; -inf if all is padding.
cudaError_t score_for_decode(const SelectionParams& params, cudaStream_t stream);
// Turns either into lists.
cudaError_t select_blocks(const SelectionParams& params, cudaStream_t stream);

}  // namespace fastpatch
