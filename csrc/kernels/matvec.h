// Linear layers on the same few rows, which are bound by reading their weights.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostMatvecLayers = 3;

// All contiguous, in the half type of `x`. Rows of `x` and `weight` start on 16 bytes.
struct MatvecLayer {
  const void* weight;    // [outputs, inputs]. It is read before earlier kernels end, so none in flight may write it.
  const void* bias;      // [outputs], optional
  void* out;             // [rows, outputs]
  int outputs;           // zero for an absent layer
  unsigned first_block;  // set by matvec()
};

struct MatvecParams {
  Array x;  // [rows, inputs], at most 8 rows
  int rows, inputs;
  MatvecLayer layers[kMostMatvecLayers];
};

cudaError_t matvec(MatvecParams params, cudaStream_t stream);

}  // namespace fastpatch
