// Puts one token's keys and values into a cache, at a position that only the GPU knows.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

struct CacheWriteParams {
  HeadArray keys, values;          // the cache
  HeadArray new_keys, new_values;  // of length 1
  const int64_t* position;         // within the cache
  int batch, heads;
  int key_size, value_size;
  DType dtype;
};

cudaError_t cache_write(const CacheWriteParams& params, cudaStream_t stream);

}  // namespace fastpatch
