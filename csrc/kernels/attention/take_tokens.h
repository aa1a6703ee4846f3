// Moves tokens between a padded batch and one packed axis, in either direction.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

struct TakeTokensParams {
  HeadArray source;  // [1, heads, any, size]
  const int* index;  // [batch, tokens], into the source's tokens; -1 takes `fill`
  void* out;         // [batch, heads, tokens, size], contiguous, and of fewer than 2^31 packs of 16 bytes
  DType dtype;
  int batch, heads, tokens, size;  // A head's bytes are a multiple of 16.
  float fill;
};

cudaError_t take_tokens(const TakeTokensParams& params, cudaStream_t stream);

}  // namespace fastpatch
