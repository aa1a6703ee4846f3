// Linear layers on the same few rows, which are bound by reading their weights, with the steps before and after them.
//
// Every step's result is stored, and rounded as a kernel of its own would. Weights of every kind are read before
// earlier kernels end, so none in flight may write them. An untyped operand has the type of `x`.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

constexpr int kMostMatvecLayers = 4, kMostMatvecRows = 16, kMostUpcoming = 8;

// An RMS norm, or with `center` a layer norm. Matrices are contiguous [rows, inputs], and all start on 16 bytes.
struct MatvecNorm {
  const void* weight;  // null for no norm
  const void* bias;    // optional, with `center`
  void* out;
  float eps, weight_offset;
  bool rounds_before_weight, center;
};

// total = residual + norm(x), which takes the place of x. Its norm is an RMS norm.
struct MatvecSandwich {
  MatvecNorm norm;
  const void* residual;
  void* total;
};

enum class WeightFormat : int {
  kPlain,
  kTransposed,  // [inputs, outputs], with an even number of outputs; not for kGate or kRotate
  kInt8,        // this and the rest need a half type
  kFloat8,
  kFourBit,
};

struct MatvecWeight {
  const void* data;  // [outputs, inputs], contiguous, with rows that start on 16 bytes
  int pitch;         // from one input to the next if transposed; from one scale to the next for 8 bits
  int skipped;       // 4 bits: the groups of 32 weights that the scales cover before `data`
  Array scales;      // 8 bits: one for each output. 4 bits: fp32, one for each block, or for 256 blocks if nested.
  // Nested, a block's scale is nested_code[nested_indices[block]] * scales[block / 256] + *nested_offset.
  const uint8_t* nested_indices;
  const float *nested_code, *nested_offset;
};

// [rows, outputs]; null for a step that is left out.
struct MatvecOutput {
  void* data;
  int64_t stride;
};

struct MatvecAdapter {
  Array down, up;  // [rank, inputs] and [outputs, rank], contiguous
  int rank;        // zero for no adapter
  float scale;
  float* hidden;  // scratch, [rows, rank], starting on 16 bytes
  MatvecOutput out;
};

struct MatvecLayer {
  MatvecWeight weight;
  int outputs;       // zero for an absent layer
  int first_tile;    // set by matvec()
  const void* bias;  // [outputs], optional
  MatvecOutput out;
  MatvecAdapter adapter;
  float factor;
  MatvecOutput scaled;
  MatvecOutput result;  // of the epilogue
  HeadArray cache;      // optional: takes the last of these outputs, as the token at `position`
};

enum class Epilogue : int {
  kNone,
  kAdd,       // out + residual
  kActivate,  // activation(out)
  kGate,      // activation(the first layer's out) * the second's, as the first's result
  kRotate,    // RoPE. Every layer has whole heads, whose size is a multiple of `rotated`.
};

struct ByteRange {
  const char* start;
  int64_t size;
};

struct MatvecParams {
  Array x;  // [rows, inputs], contiguous, with rows that start on 16 bytes
  int rows, inputs;
  MatvecSandwich sandwich;  // this and the norm need matvec_can_stage()
  MatvecNorm norm;
  Epilogue epilogue;
  const void* residual;  // contiguous [rows, outputs]
  Activation activation;
  const void *cos, *sin;  // [rows, rotated]
  int64_t table_stride;
  int head_size, rotated;
  bool interleaved;
  const int64_t* position;
  WeightFormat format;
  int block_shift;  // 4 bits: a block has 32 << block_shift weights
  float code[16];
  MatvecLayer layers[kMostMatvecLayers];
  ByteRange upcoming[kMostUpcoming];  // of later launches' weights, which this one asks for in L2

  __host__ __device__ bool has_prologue() const { return sandwich.norm.weight || norm.weight; }
};

// Each block normalises all of x for itself, which pays only while x is small. `operand_rows` counts the rows of the
// norms' weights, biases and residuals. With an adapter, a block takes one row of x.
bool matvec_can_stage(int rows, int operand_rows, int inputs, int element_size);
cudaError_t matvec(MatvecParams params, cudaStream_t stream);

}  // namespace fastpatch
