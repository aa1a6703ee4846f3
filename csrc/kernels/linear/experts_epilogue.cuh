// What follows the experts' products: a gate, or a weighted sum.
#pragma once

#include "kernels/experts/stored_experts.cuh"
#include "kernels/linear/experts.h"

namespace fastpatch {

// The outputs of one team of warps. A gate that pairs the product's halves needs half of the tile from each.
struct ExpertTile {
  const ExpertParams& p;
  int width, number;

  __device__ bool is_halved() const { return p.gated && !p.gate.interleaved; }

  // Negative past the end.
  __device__ int output(int column) const {
    const int span = is_halved() ? width / 2 : width, end = is_halved() ? p.experts.outputs / 2 : p.experts.outputs;
    const int place = number * span + (column & (span - 1));
    return place >= end ? -1 : column < span ? place : place + end;
  }
};

// In shared memory: each warp's part of each product.
struct Partials {
  float* data;
  int splits, width;

  __device__ float& at(int product, int split, int column) const {
    return data[(product * splits + split) * width + column];
  }

  __device__ float total(int product, int column) const {
    float sum = 0.f;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) sum += at(product, split, column);
    return sum;
  }
};

// Of shared memory: the partial products and, for a sum, its weights and its residual.
inline int epilogue_floats(const ExpertParams& p, int width, int splits, int products) {
  return products * splits * width + (p.sum.weights ? p.pairs + p.pairs / p.slots * width : 0);
}

// Its operands go to shared memory before the product, so that nothing is waited for after it.
template <class T, int kWidth>
struct ExpertEpilogue {
  const ExpertParams& p;
  const ExpertTile& tile;
  const Partials& partials;

  __device__ float* weights() const { return &partials.at(p.pairs, 0, 0); }
  __device__ float* residuals() const { return weights() + p.pairs; }

  template <int kColumns, class Visit>
  __device__ void for_own(int rows, Visit visit) const {
    const unsigned threads = p.sum.weights ? blockDim.x : partials.splits * kWarpSize;
#pragma unroll 1
    for (unsigned i = threadIdx.x % threads; i < rows * kColumns; i += threads) visit(i / kColumns, i % kColumns);
  }

  // Once earlier kernels have ended. Other warps load the weights than the residual, so that their waits overlap.
  __device__ void load(int rows) const {
#pragma unroll 1
    for (int pair = blockDim.x - 1 - threadIdx.x; pair < p.pairs; pair += blockDim.x) {
      weights()[pair] = load_floats<1>(p.sum.weights, pair)[0];
    }
    if (!p.sum.residual) return;
    for_own<kWidth>(rows, [&](int row, int column) {
      const int output = max(tile.output(column), 0);
      residuals()[row * kWidth + column] = static_cast<const T*>(p.sum.residual)[row * p.experts.outputs + output];
    });
  }

  // Of one team's job. A thread takes two outputs that a gate would pair.
  __device__ void finish(const int* pairs, int count) const {
    constexpr int kHalf = kWidth / 2;
    for_own<kHalf>(count, [&](int member, int place) {
      const int first = tile.is_halved() ? place : 2 * place, second = first + (tile.is_halved() ? kHalf : 1);
      if (tile.output(first) < 0) return;
      const int pair = pairs[member];
      const T gate = partials.total(member, first), up = partials.total(member, second);
      T* out = static_cast<T*>(p.out) + pair * p.experts.outputs;
      out[tile.output(first)] = gate, out[tile.output(second)] = up;
      if (!p.gated) return;
      static_cast<T*>(p.gated)[pair * (p.experts.outputs / 2) + tile.number * kHalf + place] = gated(p.gate, gate, up);
    });
  }

  __device__ void add_up(int rows) const {
    for_own<kWidth>(rows, [&](int row, int column) {
      if (tile.output(column) < 0) return;
      float sum = 0.f;
#pragma unroll 1
      for (int split = 0; split < partials.splits; ++split) {
#pragma unroll 4
        for (int pair = row * p.slots; pair < (row + 1) * p.slots; ++pair) {
          sum += partials.at(pair, split, column) * weights()[pair];
        }
      }
      const int index = row * p.experts.outputs + tile.output(column);
      const T rounded = static_cast<T*>(p.out)[index] = sum;
      if (p.sum.residual) static_cast<T*>(p.sum.total)[index] = float(rounded) + residuals()[row * kWidth + column];
    });
  }
};

}  // namespace fastpatch
