// LoRA on the rows of a decode step, each of which may have its own adapter. It follows the layers' own products.
//
// The adapters' weights are read before earlier kernels end, so none in flight may write them.
#pragma once

#include "common/activation.h"
#include "common/dropout.h"
#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostAdaptedLayers = 3, kMostRowAdapters = 48;
constexpr int kAdapterSlice = 2048;  // the inputs that one block sums over
constexpr int kAdapterRanks = 16;    // that a warp takes at a time

struct RowAdapter {
  const void *down, *up;  // [rank, inputs] and [outputs, rank], contiguous
  DType dtype;
  int rank;
  int number;  // It serves the rows that have this choice.
  float scale;
  DropoutParams dropout;  // on its input. A seed of zero turns it off.
  int first_rank;         // its place in `hidden`, a multiple of kAdapterRanks
};

struct AdaptedLayer {
  const void* product;  // [rows, outputs], contiguous
  void* out;            // likewise
  int outputs;
  int first_adapter, end_adapter;
};

struct RowAdapterParams {
  Array x;  // [rows, inputs], contiguous, with rows that start on 16 bytes. An untyped operand has its type.
  int rows, inputs;
  const int64_t* choices;  // [rows]. Without them, every adapter serves every row.
  float* hidden;           // scratch, [ceil(inputs / kAdapterSlice), rows, ranks]
  int ranks;
  const void* residual;  // optional, and added to a single layer
  bool is_gated;         // If so, the first layer's `out` gets activation(the first) * the second.
  Activation activation;
  // Whether the kernel ahead has waited for `x` before it let this one start, so that both can run at once.
  bool is_input_ready;
  int layer_count, adapter_count;
  AdaptedLayer layers[kMostAdaptedLayers];
  RowAdapter adapters[kMostRowAdapters];  // in the order of their layers, each of which has at least one
};

cudaError_t row_adapters(const RowAdapterParams& params, cudaStream_t stream);

}  // namespace fastpatch
