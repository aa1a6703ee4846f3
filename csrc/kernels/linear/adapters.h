// LoRA's thin products over many rows, in both directions. ops/linear/adapters.py specifies them.
#pragma once

#include "common/dropout.h"
#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostAdapters = 3;
constexpr int kRankStep = 16;

// One side of an adapter: its `down` with the layers' input, or its `up` with that layer's result.
struct AdapterSide {
  const void* rows;       // [rows, width], in the half type of the products; `width` is a multiple of 8
  void* out;              // `rows` plus an update
  void* hidden;           // [rows, adapters, padded rank], from this adapter's place on
  int width, column;      // where it lies among the `matrices`
  Array weight;           // the adapter's own tensor, or its gradient
  bool is_transposed;     // whether that is [width, rank]
  DropoutParams dropout;  // of `rows`, or of the update
  float scale;
};

struct AdapterParams {
  AdapterSide sides[2 * kMostAdapters];
  int count;  // of the sides
  DType dtype;
  int rows, rank, padded_rank, hidden_width;
  void* matrices;  // [padded rank, matrices_width]
  int matrices_width;
};

// Copies each side's weight into the matrices.
cudaError_t pack_adapters(const AdapterParams& params, cudaStream_t stream);

// hidden = scale * dropout(rows) matrix^T, for each side.
cudaError_t project_to_rank(const AdapterParams& params, cudaStream_t stream);

// out = rows + dropout(hidden matrix), for each side. If they `share_rows`, the first side's out gets all the updates.
cudaError_t expand_from_rank(const AdapterParams& params, bool share_rows, cudaStream_t stream);

// weight = hidden^T dropout(rows), for each side.
cudaError_t adapter_gradients(const AdapterParams& params, cudaStream_t stream);

}  // namespace fastpatch
