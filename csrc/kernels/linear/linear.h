// Linear layers that read the same rows, each with its bias, and an activation, a gate or a residual. Hopper only.
#pragma once

#include <cuda_runtime.h>

#include "common/activation.h"
#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostProjections = 3;

struct Projection {
  void *weight, *bias;  // [columns, depth], and optional [columns]
  void* out;            // [rows, columns]
  int columns;
};

// kGated writes activation(first projection) * (second projection) to the first one's `out`.
enum class LinearEpilogue : int { kPlain, kActivated, kGated };

// All are contiguous, of one dtype, and start on 16 bytes. `depth` and all `columns` are multiples of 8.
struct LinearParams {
  void* x;         // [rows, depth]
  void* residual;  // optional [rows, columns], which is added to a single plain projection
  Projection projections[kMostProjections];
  int outputs;  // the projections that have an `out`
  DType dtype;
  int rows, depth;
  LinearEpilogue epilogue;
  Activation activation;
};

struct SplitTile {
  int rows, columns;
  int stages;        // the steps of the depth that a block holds at once
  bool is_streamed;  // whether the weights come from memory, as in a decode step. Then none is asked for early.
  bool is_alone;     // whether no two of the launch's blocks may share a multiprocessor
};

// Gives each tile of the outputs to a cluster of `splits` blocks, which share its depth. Only some tiles have a kernel.
cudaError_t linear_split(const LinearParams& params, SplitTile tile, int splits, cudaStream_t stream);

// For products in a half type, with at least a tile of 128 by 128 for each multiprocessor.
cudaError_t linear_persistent(const LinearParams& params, cudaStream_t stream);

}  // namespace fastpatch
