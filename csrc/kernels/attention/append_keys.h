// Joins a cache's keys and values with those of new tokens, into new contiguous arrays.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

// The keys, or the values. A head's bytes are a multiple of 16.
struct AppendedHeads {
  HeadArray held, added;  // `held` is not read if it has no tokens
  void* joined;           // [batch, heads, held_tokens + added_tokens, size]
  int size, element_bytes;
};

struct AppendKeysParams {
  AppendedHeads keys, values;  // each has fewer than 2^31 elements
  int batch, heads, held_tokens, added_tokens;
};

cudaError_t append_keys(const AppendKeysParams& params, cudaStream_t stream);

}  // namespace fastpatch
