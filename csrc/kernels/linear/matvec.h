// Linear layers on the same few rows, which are bound by reading their weights, with the steps before and after them.
//
// Every step's result is stored, and rounded as a kernel of its own would. Weights of every kind are read before
// earlier kernels end, so none in flight may write them. An untyped operand has the type of `x`.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/linear/weights.h"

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
  PackedWeight weight;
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
  Element element;  // not kTransposed with kGate or kRotate
  MatvecLayer layers[kMostMatvecLayers];
  ByteRange upcoming[kMostUpcoming];  // of later launches' weights, which this one asks for in L2

  __host__ __device__ bool has_prologue() const { return sandwich.norm.weight || norm.weight; }
};

// How packed weights are cut into tiles, as ops/linear/packed_tiling.py chooses. The launch may have no prologue.
struct MatvecTiling {
  int rows;  // of a tile; zero for the matrix-vector kernel, which takes no more than kMostMatvecRows
  int outputs;
  bool is_for_hopper;
  int span;  // the stages that a block takes
  // Scratch. Without it, blocks take whole tiles and write only each layer's `out`, two outputs at a time.
  float* slots;
  int64_t slots_size;
};

// Each block normalises all of x for itself, which pays only while x is small. `operand_rows` counts the rows of the
// norms' weights, biases and residuals. With an adapter, a block takes one row of x.
bool matvec_can_stage(int rows, int operand_rows, int inputs, int element_size, bool is_packed);
cudaError_t matvec(MatvecParams params, const MatvecTiling& tiling, cudaStream_t stream);

}  // namespace fastpatch
