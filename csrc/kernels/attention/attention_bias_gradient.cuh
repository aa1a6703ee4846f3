// Sums the gradient of a query tile's scores along its diagonals, in a fixed order.
#pragma once

#include "kernels/attention/attention_tile.cuh"

namespace fastpatch {

template <int kQueries, int kKeys>
struct BiasGradient {
  static constexpr int kWarps = kQueries / 16, kThreads = kWarps * kWarpSize, kWarpDiagonals = kKeys + 15;
  static_assert(kQueries + kKeys - 1 <= kThreads, "a thread for each diagonal");

  struct Shared {
    // Each row is shifted so that a diagonal stands in one column. Rows 8 apart are added beforehand.
    float skewed[kWarps][8][kWarpDiagonals + 1];
    Floats<2> scratch[scratch_size(kThreads, 1)];
  };

  Shared& shared;
  float* centre;  // of this tile's own table, in global memory
  int radius;
  Floats<2> ends = {};  // this thread's share of the two entries that serve all greater distances

  __device__ void start() const {
    for (int i = threadIdx.x; i < sizeof(shared.skewed) / 4; i += kThreads) (&shared.skewed[0][0][0])[i] = 0.f;
    for (int distance = int(threadIdx.x) - radius; distance <= radius; distance += kThreads) centre[distance] = 0.f;
  }

  // `corner` is the distance from the tile's first query to the first key. Needs a barrier since the last call.
  __device__ void add(const float (&grads)[kKeys / 2], int corner) {
    float sum = 0.f;
    if (corner - (kQueries - 1) >= radius || corner + kKeys - 1 <= -radius) {
#pragma unroll
      for (float grad : grads) sum += grad;
      return add_to_end(corner, sum);
    }
    float* mine = &shared.skewed[threadIdx.x / kWarpSize][lane_row()][lane_column() + 7 - lane_row()];
#pragma unroll
    for (int j = 0; j <= kKeys / 8; ++j) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        mine[8 * j + odd] = (j > 0 ? grads[4 * j - 4 + odd] : 0.f) + (j < kKeys / 8 ? grads[4 * j + 2 + odd] : 0.f);
      }
    }
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (const unsigned diagonal = threadIdx.x - 16 * (kWarps - 1 - warp); diagonal < kWarpDiagonals) {
#pragma unroll
        for (int row = 0; row < 8; ++row) sum += shared.skewed[warp][row][diagonal];
      }
    }
    const int distance = corner - (kQueries - 1) + int(threadIdx.x);
    // No other thread adds here between two barriers. Atomic only so that nothing waits for the old value.
    abs(distance) < radius ? void(atomicAdd(centre + distance, sum)) : add_to_end(distance, sum);
  }

  __device__ void finish() {
    ends = Group<>{kThreads}.all_reduce(ends, Sum{}, shared.scratch);
    if (threadIdx.x == 0) centre[-radius] += ends[0], centre[radius] += ends[1];
  }

 private:
  __device__ void add_to_end(int distance, float sum) {
    ends = ends + (distance > 0 ? Floats<2>{0.f, sum} : Floats<2>{sum, 0.f});
  }
};

}  // namespace fastpatch
