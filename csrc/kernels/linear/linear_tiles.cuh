// What both linear kernels share: how the columns of several projections are cut into tiles, and fetched.
#pragma once

#include "common/activation.cuh"
#include "common/cluster.cuh"
#include "common/tensor_map.cuh"
#include "kernels/linear/linear.h"

namespace fastpatch {

struct LinearMaps {
  CUtensorMap x, weights[kMostProjections];
};

// A box of weights is half a tile's.
inline bool describe(LinearMaps& maps, const LinearParams& p, int tile_rows, int tile_columns) {
  require_context();
  bool is_described = describe(maps.x, {p.x, 0, 0, p.depth}, 1, 1, p.rows, p.depth, tile_rows);
  for (int i = 0; i < kMostProjections && p.projections[i].weight; ++i) {
    const Projection& one = p.projections[i];
    is_described &=
        describe(maps.weights[i], {one.weight, 0, 0, p.depth}, 1, 1, one.columns, p.depth, tile_columns / 2);
  }
  return is_described;
}

// The kColumns rows of weights that one tile multiplies. With a gate, the first half of them are the gate's and the
// second half are the same rows of the other projection, so the tile writes half as many columns.
template <int kColumns>
struct ColumnTile {
  int output = 0, column;

  struct Half {
    int projection, column;
  };

  __host__ __device__ static int count(const LinearParams& p, int output) {
    const int columns = p.projections[output].columns * (p.epilogue == LinearEpilogue::kGated ? 2 : 1);
    return (columns + kColumns - 1) / kColumns;
  }

  static int count(const LinearParams& p) {
    int total = 0;
    for (int output = 0; output < p.outputs; ++output) total += count(p, output);
    return total;
  }

  __device__ ColumnTile(const LinearParams& p, int index) {
    while (index >= count(p, output)) index -= count(p, output++);
    column = index * (p.epilogue == LinearEpilogue::kGated ? kColumns / 2 : kColumns);
  }

  __device__ Half half(const LinearParams& p, int which) const {
    return p.epilogue == LinearEpilogue::kGated ? Half{which, column} : Half{output, column + which * kColumns / 2};
  }
};

// N values of a projection's bias, or zeros where it has none.
template <class T, int N>
__device__ Pack<T, N> bias_at(const Projection& projection, int column) {
  return load_if<N>(projection.bias && column < projection.columns, static_cast<const T*>(projection.bias) + column);
}

// Calls `visit` with a function that applies this activation to Floats.
template <class Visitor>
__device__ __forceinline__ void with_activation(Activation activation, Visitor visit) {
  switch (activation) {
    case Activation::kSilu:
      return visit([](const auto& x) { return activate<Activation::kSilu, true>(x).value; });
    case Activation::kGelu:
      return visit([](const auto& x) { return activate<Activation::kGelu, true>(x).value; });
    case Activation::kGeluTanh:
      return visit([](const auto& x) { return activate<Activation::kGeluTanh, true>(x).value; });
    default:
      return visit([](const auto& x) { return activate<Activation::kRelu, true>(x).value; });
  }
}

}  // namespace fastpatch
