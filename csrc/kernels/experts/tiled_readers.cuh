// TileProduct's readers for experts. A warp has two sets of eight neighbouring outputs, its sides.
#pragma once

#include "kernels/experts/stored_experts.cuh"
#include "kernels/linear/tile_product.cuh"

namespace fastpatch {

template <class T, ExpertLayout kLayout>
struct ExpertTileReader : TileReader<T, kLayout == ExpertLayout::kRows       ? 16
                                        : kLayout == ExpertLayout::kEightBit ? 8
                                                                             : 4> {
  // `sides` are the first output of each.
  __device__ void aim_at(const StoredExperts& e, int expert, const int (&sides)[2]) {
    const unsigned row = expert * e.outputs + threadIdx.x % kWarpSize / 4;
    this->aim(e.weight, row + sides[0], row + sides[1], e.inputs, e.inputs / 8 * e.element.bits());
  }
};

// A stage has the 16 bytes of each side for each input, which the warp transposes as it loads them.
template <class X>
struct ExpertTileReader<X, ExpertLayout::kColumns> {
  using T = X;
  static constexpr int kDepth = 64, kWarpBytes = 2 * kDepth * 16, kTableBytes = 0;

  const int lane = threadIdx.x % kWarpSize;
  const T* source;
  int inputs, outputs;

  __device__ void prepare(const Element&, Shared, int) {}
  __device__ void prefetch(int) const {}
  __device__ void begin(int) {}
  __device__ void decode(StepFragments& fragments, StepFragments raw, int, int) const { fragments = raw; }
  __device__ float output_scale(int) const { return 1.f; }

  __device__ void aim_at(const StoredExperts& e, int expert, const int (&sides)[2]) {
    inputs = e.inputs, outputs = e.outputs;
    source =
        static_cast<const T*>(e.weight.data) + int64_t(expert) * inputs * outputs + (lane % 2 ? sides[1] : sides[0]);
  }

  static __device__ int place(int side, int input) { return side * kDepth * 16 + (input * 16 ^ side * 64); }

  __device__ void copy(Shared own, int first) const {
#pragma unroll
    for (int i = 0; i < kDepth; i += 16) {
      const int input = i + lane / 2;
      copy_to_stage(own + place(lane % 2, input), source + int64_t(first + input) * outputs, first + input < inputs);
    }
  }

  __device__ StepFragments load(Shared own, int step) const {
    StepFragments raw;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_matrices<true>(raw.words[i],
                          &(own + place(lane / 8 % 2, 32 * step + 16 * i + lane / 16 * 8 + lane % 8)).as<char>());
    return raw;
  }
};

// A lane's own words are its fragments. It also holds the scales of its outputs for one of a stage's four steps.
template <class X>
struct ExpertTileReader<X, ExpertLayout::kSwizzled> {
  using T = X;
  static constexpr int kDepth = 128, kWarpBytes = kWarpOutputs * kDepth / 2, kTableBytes = 0;

  const int lane = threadIdx.x % kWarpSize;
  const char* source;
  const uint8_t* scales;
  int inputs;
  uint32_t stored[2], held;

  __device__ void prepare(const Element&, Shared, int) {}
  __device__ void prefetch(int) const {}
  __device__ float output_scale(int) const { return Swizzle::kOutputScale; }

  __device__ void aim_at(const StoredExperts& e, int expert, const int (&sides)[2]) {
    const int64_t row = expert * e.outputs + sides[0];
    inputs = e.inputs, scales = e.weight.scale_bytes + (row + lane / 4) * (inputs / 32);
    source = static_cast<const char*>(e.weight.data) + row * (inputs / 2) + Swizzle::offset(inputs, lane / 4, lane % 4);
  }

  // Past the row's end it repeats the last scale, where x is zero.
  __device__ void begin(int input) {
#pragma unroll
    for (int side = 0; side < 2; ++side)
      stored[side] = scales[min(input / 32 + lane % 4, inputs / 32 - 1) + side * (inputs / 4)];
  }

  __device__ void copy(Shared own, int first) const {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      copy_to_stage(own + (512 * i + 16 * lane), source + 2 * first + 128 * i, first + 64 * i < inputs);
  }

  __device__ StepFragments load(Shared own, int step) const {
    const auto words = (own + (step / 2 * 512 + 16 * lane + step % 2 * 8)).read<2, uint32_t>();
    return {{{words[0]}, {words[1]}}};
  }

  __device__ void decode(StepFragments& fragments, StepFragments raw, int step, int input) {
    if (step == 0)
      held = __byte_perm(Swizzle::factor(stored[0]), Swizzle::factor(stored[1]), 0x5410), begin(input + kDepth);
    const uint32_t both = __shfl_sync(~0u, held, step, 4);
    const uint32_t factors[2] = {__byte_perm(both, 0, 0x1010), __byte_perm(both, 0, 0x3232)};
#pragma unroll
    for (int i = 0; i < 2; ++i) Swizzle::unpack(raw.words[i][0], factors, fragments.words[i]);
  }
};

}  // namespace fastpatch
