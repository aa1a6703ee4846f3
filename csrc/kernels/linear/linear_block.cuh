// One block's share of a product in the split kernel: its tile, its shared memory, and the sums over its steps.
#pragma once

#include "kernels/linear/linear_tiles.cuh"

namespace fastpatch {

template <class T, int kRowsOf, int kColumnsOf, int kStagesOf>
struct Tiling {
  using Element = T;
  static constexpr int kRows = kRowsOf, kColumns = kColumnsOf, kStages = kStagesOf;
  static constexpr int kConsumers = kRows / 64 * kWarpgroupSize, kThreads = kConsumers + kWarpSize;
  static constexpr int kPrefetchedSteps = 768 / kColumns, kWeightBytes = kColumns * kSlabRowBytes;

  struct Stage {
    char x[kRows * kSlabRowBytes], weight[kWeightBytes];
  };
  struct Shared {
    union {
      Stage stages[kStages];
      float sums[kRows][kColumns + 8];  // The spare columns put neighbouring rows in other banks.
    };
    char low_weights[2][sizeof(T) == 4 ? kWeightBytes : 8];  // Only fp32 has them.
    Ring<kStages> ring;
  };
  static constexpr int kResidentBlocks = sizeof(Shared) < 112 * 1024 ? 2 : 1;

  // Rows go fastest, so that the blocks which read the same weights run together.
  struct Work {
    int rank, splits, row, first_step, steps;
    ColumnTile<kColumns> columns;

    __device__ Work(const LinearParams& p, int splits, int row_tiles)
        : rank(blockIdx.x % splits),
          splits(splits),
          row(first_row(p, blockIdx.x / splits % row_tiles, kRows)),
          first_step(steps_of(p) * rank / splits),
          steps(steps_of(p) * (rank + 1) / splits - first_step),
          columns(p, blockIdx.x / splits / row_tiles) {}
  };
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

template <class Shape>
__device__ void multiply_halves(float (&sums)[Shape::kColumns / 2], int steps, typename Shape::Shared& shared,
                                int warp) {
  using T = typename Shape::Element;
  constexpr int kFirst = Shape::kColumns < 128 ? Shape::kColumns : 128, kRest = Shape::kColumns - kFirst;
  for (int step = 0; step < steps; ++step) {
    const auto& stage = shared.stages[step % Shape::kStages];
    const SlabDescriptor x(stage.x + warp / 4 * 64 * kSlabRowBytes, 16), weight(stage.weight, 16);
    shared.ring.await(step);
    wgmma_begin();
#pragma unroll
    for (int byte = 0; byte < kSlabRowBytes; byte += 32) {
      wgmma_shared<T, kFirst>(sums, x.at(byte), weight.at(byte), step || byte);
      if constexpr (kRest > 0)
        wgmma_shared<T, kRest>(sums + kFirst / 2, x.at(byte), weight.at(kFirst * kSlabRowBytes + byte), step || byte);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step && threadIdx.x % kWarpSize == 0) shared.ring.release(step - 1);
  }
  wgmma_wait<0>();
  pin(sums);
}

// wgmma reads the top bits of each weight where it lies. This writes what those leave over, in the same layout.
template <class Shape>
__device__ void write_low_weights(typename Shape::Shared& shared, int step) {
  constexpr int kPacks = Shape::kWeightBytes / 16 / Shape::kConsumers;
  const auto* weights = reinterpret_cast<const float*>(shared.stages[step % Shape::kStages].weight);
  auto* lows = reinterpret_cast<uint32_t*>(shared.low_weights[step % 2]);
  shared.ring.await(step);
#pragma unroll 4
  for (int pack = 0; pack < kPacks; ++pack) {
    const int at = 4 * (pack * Shape::kConsumers + threadIdx.x);
    const Floats<4> whole = load<4>(weights + at);
    Pack<uint32_t, 4> low;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      low[i] = __float_as_uint(whole[i] - __uint_as_float(__float_as_uint(whole[i]) & kTf32Bits)) + kHalfTf32Unit;
    store(lows + at, low);
  }
  fence_shared_writes();
}

// Three TF32 products stand for one in fp32, as Tf32Pair explains. Tensor cores round their sums toward zero, so each
// step starts from nothing, takes its small terms first, and is added to the others outside them.
template <class Shape>
__device__ void multiply_floats(float (&sums)[Shape::kColumns / 2], int steps, typename Shape::Shared& shared,
                                int warp) {
  constexpr int kColumns = Shape::kColumns, kSlices = kSlabRowBytes / 32;
  const int lane = threadIdx.x % kWarpSize;
  float product[32];  // of 64 columns at a time, as more would not fit in registers
#pragma unroll
  for (float& sum : sums) sum = 0.f;
  write_low_weights<Shape>(shared, 0);
  for (int step = 0; step < steps; ++step) {
    const auto& stage = shared.stages[step % Shape::kStages];
    uint32_t high[kSlices][4], low[kSlices][4];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int swizzled = (2 * slice + lane / 16) ^ lane % 8;
      load_matrices<false>(high[slice], stage.x + (16 * warp + lane % 16) * kSlabRowBytes + 16 * swizzled);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Tf32Pair pair(high[slice][i]);
        high[slice][i] = pair.high, low[slice][i] = pair.low;
      }
      pin(high[slice]), pin(low[slice]);
    }
    barrier_sync(1, Shape::kConsumers);  // All have written this step's low weights, and are done with the last one's.

    const SlabDescriptor weight(stage.weight, 16), low_weight(shared.low_weights[step % 2], 16);
#pragma unroll
    for (int column = 0; column < kColumns; column += 64) {
      const auto byte_of = [&](int slice) { return column * kSlabRowBytes + 32 * slice; };
      wgmma_begin();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        wgmma_tf32(product, low[slice], weight.at(byte_of(slice)), slice);
        wgmma_tf32(product, high[slice], low_weight.at(byte_of(slice)), true);
      }
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) wgmma_tf32(product, high[slice], weight.at(byte_of(slice)), true);
      wgmma_commit();
      if (column + 64 == kColumns && step + 1 < steps) write_low_weights<Shape>(shared, step + 1);
      wgmma_wait<0>();
      pin(product);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[column / 2 + i] += product[i];
    }
    if (lane == 0) shared.ring.release(step);
  }
}

// Leaves this block's share of the product in `shared.sums`.
template <class Shape>
__device__ void multiply(int steps, typename Shape::Shared& shared) {
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0), lane = threadIdx.x % kWarpSize;
  float sums[Shape::kColumns / 2];
  if constexpr (std::is_same_v<typename Shape::Element, float>) {
    multiply_floats<Shape>(sums, steps, shared, warp);
  } else {
    multiply_halves<Shape>(sums, steps, shared, warp);
  }
  barrier_sync(1, Shape::kConsumers);  // The sums overwrite stages that other warps have been reading.
#pragma unroll
  for (int i = 0; i < Shape::kColumns / 4; ++i) {
    float* pair = &shared.sums[16 * warp + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2];
    store(pair, Floats<2>{sums[2 * i], sums[2 * i + 1]});
  }
}

#endif

}  // namespace fastpatch
