// Rotary position embedding of queries and keys in one launch, after their RMS norms if they have them.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

enum class RopeNorm : int { kNone, kEachHead, kAllHeads };

struct RopeOperand {
  Array x;  // [tokens, heads, head_size], dense within a token
  int64_t token_stride;
  Array out;     // contiguous
  Array weight;  // of the norm, in x's dtype; without one, pass an offset of 1
  int heads;
  float per_column;  // 1 / the width of its norm
};

struct RopeParams {
  RopeOperand q, k;
  Array cos, sin;  // contiguous [table_rows, rotated], in fp32, or in the dtype of both x and out; token t reads row t
                   // % table_rows
  int64_t tokens, table_rows;
  int head_size, rotated;  // both even, and head_size at most 512; features past `rotated` pass through
  bool interleaved;        // pairs are neighbours, not rotated / 2 apart
  bool transposed;         // the gradient
  RopeNorm norm;  // needs 16-byte packs, and a head of at most 1 KB or, each padded to a power of two, heads of 24 KB
  float eps, weight_offset;
  bool rounds_before_weight;
};

cudaError_t rope(const RopeParams& params, cudaStream_t stream);

}  // namespace fastpatch
