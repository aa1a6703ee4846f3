// How the recurrent kernels see their inputs.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

// [batch, tokens, heads], or that with a dense last axis of features. It needs no alignment.
struct Sequence {
  Array array;
  int64_t batch_stride, token_stride, head_stride;

  __host__ __device__ int64_t offset(int batch, int token, int head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace fastpatch
