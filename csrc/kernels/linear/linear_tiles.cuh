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

// The copy engine sees each row as 16-bit words, whatever the type. A step of a product takes one slab of them.
__host__ __device__ inline int row_words(const LinearParams& p) {
  return p.depth * (p.dtype == DType::kFloat32 ? 2 : 1);
}
__host__ __device__ inline int steps_of(const LinearParams& p) {
  return (row_words(p) + kSlabColumns - 1) / kSlabColumns;
}

// The copy engine is slow on rows that lie outside a tensor. So a tile that would hang over moves up, and writes some
// of its neighbour's results again, and one that is higher than all the rows fetches only those.
inline __device__ int first_row(const LinearParams& p, int index, int tile_rows) {
  return max(min(index * tile_rows, p.rows - tile_rows), 0);
}
__host__ __device__ inline int box_rows(const LinearParams& p, int tile_rows) {
  return p.rows < tile_rows ? p.rows : tile_rows;
}

// A box of weights is half a tile's.
inline bool describe(LinearMaps& maps, const LinearParams& p, int tile_rows, int tile_columns) {
  require_context();
  const auto matrix = [words = row_words(p)](CUtensorMap& map, void* data, int rows, int rows_of_box) {
    return describe(map, {data, 0, 0, words}, 1, 1, rows, words, rows_of_box);
  };
  bool is_described = matrix(maps.x, p.x, p.rows, box_rows(p, tile_rows));
  for (int i = 0; i < kMostProjections && p.projections[i].weight; ++i)
    is_described &= matrix(maps.weights[i], p.projections[i].weight, p.projections[i].columns, tile_columns / 2);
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
template <class T, class Visitor>
__device__ __forceinline__ void with_activation(Activation activation, Visitor visit) {
  constexpr bool kIsHalf = sizeof(T) == 2;
  switch (activation) {
    case Activation::kSilu:
      return visit([](const auto& x) { return activate<Activation::kSilu, kIsHalf>(x).value; });
    case Activation::kGelu:
      return visit([](const auto& x) { return activate<Activation::kGelu, kIsHalf>(x).value; });
    case Activation::kGeluTanh:
      return visit([](const auto& x) { return activate<Activation::kGeluTanh, kIsHalf>(x).value; });
    default:
      return visit([](const auto& x) { return activate<Activation::kRelu, kIsHalf>(x).value; });
  }
}

}  // namespace fastpatch
