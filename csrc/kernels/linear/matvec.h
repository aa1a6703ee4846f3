// Linear layers on the same few rows, which are bound by reading their weights, with the steps before and after them.
//
// Every step's result is stored, and rounded as a kernel of its own would. Weights, the norm's too, are read before
// earlier kernels end, so none in flight may write them. All operands have the half type of `x`.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

constexpr int kMostMatvecLayers = 3, kMostMatvecRows = 16;

struct MatvecNorm {
  const void* weight;  // [inputs]; null for no norm
  void* out;           // [rows, inputs]
  float eps, weight_offset;
  bool rounds_before_weight;
};

struct MatvecLayer {
  const void* weight;  // [outputs, inputs], contiguous, with rows that start on 16 bytes
  const void* bias;    // [outputs], optional
  void* out;           // [rows, outputs]
  int64_t out_stride;
  void* result;     // of the epilogue, contiguous [rows, outputs]; null if the layer takes no part in it
  HeadArray cache;  // optional: takes the result, or else `out`, as the token at `position`
  int outputs;      // zero for an absent layer
  int first_tile;   // set by matvec()
};

enum class Epilogue : int {
  kNone,
  kAdd,       // out + residual
  kActivate,  // activation(out)
  kGate,      // activation(the first layer's out) * the second's, as the first's result
  kRotate,    // RoPE. Every layer has whole heads, whose size is a multiple of `rotated`.
};

struct MatvecParams {
  Array x;  // [rows, inputs], contiguous, with rows that start on 16 bytes
  int rows, inputs;
  MatvecNorm norm;  // RMS; needs matvec_takes_norm()
  MatvecLayer layers[kMostMatvecLayers];
  Epilogue epilogue;
  const void* residual;  // contiguous [rows, outputs]
  Activation activation;
  const void *cos, *sin;  // [rows, rotated]
  int64_t table_stride;
  int head_size, rotated;
  bool interleaved;
  const int64_t* position;
};

// Each block normalises all of x for itself, which pays only while x is small.
bool matvec_takes_norm(int rows, int inputs);
cudaError_t matvec(MatvecParams params, cudaStream_t stream);

}  // namespace fastpatch
