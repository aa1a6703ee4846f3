// How a warp multiplies a run of weights by x. `values(row, step, part)` gives the 16 bytes of x that go with a part,
// and `refill(step)` is called once a step's weights have been used.
#pragma once

#include "kernels/linear/matvec_readers.cuh"

namespace fastpatch {

// In shared memory, four warps' sums lie side by side, for [rows, sides, pairs].
constexpr int kOutputBytes = sizeof(Floats<4>), kRowBytes = kTileOutputs * kOutputBytes;

// Half types, on tensor cores. Lane 4g + t holds the same inputs of pair g's weights and of x's row g. They are not
// those that mma expects there, but both operands are permuted alike, which leaves the sum the same.
template <class Reader, int kRows>
struct TensorCoreSums {
  static constexpr int kHalves = kRows / 8, kParts = Reader::kLaneInputs / 8;
  static constexpr int kChains = 2 / kHalves;  // an mma waits for the one before it in its chain

  float sums[kChains][kHalves][4] = {};

  template <class Values, class Refill>
  __device__ void add(const Reader& reader, int, Values values, Refill refill) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const Words first = reader.unpack(step, 0, part), second = reader.unpack(step, 1, part);
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const Words x = values(half, step, part);
#pragma unroll
          for (int word = 0; word < 4; word += 2) {
            const uint32_t weights[4] = {first[word], second[word], first[word + 1], second[word + 1]};
            mma<typename Reader::T>(sums[word / 2 % kChains][half], weights, &x[word]);
          }
        }
      }
      refill(step);
    }
  }

  // The row of x that this lane reads for values(index, ...).
  static __device__ int row_of(int index) { return threadIdx.x % kWarpSize / 4 + 8 * index; }

  // Where this lane stores its first sum, from its warp's start.
  static __device__ int place() { return threadIdx.x % 4 * 2 * kRowBytes + threadIdx.x % kWarpSize / 4 * kOutputBytes; }

  __device__ void store(Shared target, int rows) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 8 * half + i % 2, offset = row * kRowBytes + i / 2 * kTilePairs * kOutputBytes;
        const float sum = kChains == 2 ? sums[0][half][i] + sums[kChains - 1][half][i] : sums[0][half][i];
        if (int(threadIdx.x % 4 * 2) + row < rows) (target + offset).as<float>() = sum;
      }
    }
  }
};

// fp32, with no tensor cores: each lane reads every row.
template <class Reader, int kRows>
struct FloatSums {
  static constexpr int kGroup = kRows > 4 ? 2 : 1;  // rows whose loads overlap

  float sums[kRows][2] = {};

  template <class Values, class Refill>
  __device__ void add(const Reader& reader, int rows, Values values, Refill refill) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row % kGroup == 0 && row >= rows) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto x = bit_cast<Floats<4>>(values(row, step, 0));
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          add_elements(sums[row][side], x * bit_cast<Floats<4>>(reader.unpack(step, side, 0)));
        }
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) refill(step);
  }

  static __device__ int row_of(int index) { return index; }

  static __device__ int place() { return (threadIdx.x % 2 * kTilePairs + threadIdx.x % kWarpSize / 4) * kOutputBytes; }

  __device__ void store(Shared target, int rows) const {
    const bool side = threadIdx.x % 2;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
      const float sum = (side ? sums[row][1] : sums[row][0]) + from_lane_xor(side ? sums[row][0] : sums[row][1], 1);
      const float total = sum + from_lane_xor(sum, 2);
      if (threadIdx.x % 4 < 2) (target + row * kRowBytes).as<float>() = total;
    }
  }
};

}  // namespace fastpatch
