// Reads from a mask which keys each real token sees, once the padding has been taken out.
#pragma once

#include "kernels/attention/attention.h"

namespace fastpatch {

struct KeyRangesParams {
  BoolMask mask;      // with a row for each query, and as many keys
  const int* places;  // [tokens], of each real token in [batch * keys]
  const int* ranks;   // [batch, keys], each token's place among the real ones, or -1 for padding
  int tokens;
  KeyRange* ranges;  // [tokens]; empty for a token that sees no key, padding, or keys with a real token between them
};

cudaError_t key_ranges(const KeyRangesParams& params, cudaStream_t stream);

}  // namespace fastpatch
