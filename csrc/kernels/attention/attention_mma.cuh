// Tiles of tokens in shared memory, and one warp's products with them, for sm_80 and later.
#pragma once

#include "common/mma.cuh"
#include "kernels/attention/attention_tile.cuh"

namespace fastpatch {

template <class T, int kHeadSize, int kTokens>
struct TokenTile {
  static constexpr int kPack = kPackSize<T>;

  T rows[kTokens][kHeadSize + kPack];  // the 8 rows of a matrix fall in different banks

  // Starts to copy the tokens from `first` on. Those outside `length`, and features past `head_size`, become zeros.
  template <int kThreads>
  __device__ void fetch(const HeadArray& source, int batch, int head, int first, int length, int head_size) {
    constexpr int kPacks = kHeadSize / kPack;
    const T* start = head_start<T>(source, batch, head);
    const int column = threadIdx.x % kPacks * kPack;
#pragma unroll
    for (int pass = 0; pass < kTokens; pass += kThreads / kPacks) {
      const int row = pass + threadIdx.x / kPacks;
      const bool valid = unsigned(first + row) < length && column < head_size;
      copy_async(&rows[row][column], valid ? start + (first + row) * source.token_stride + column : start, valid);
    }
  }

  // sums[16 x kTokens] += (this warp's 16 tokens of `left`) tile^T
  template <int kLeftTokens>
  __device__ void add_dot_products(float (&sums)[kTokens / 2], const TokenTile<T, kHeadSize, kLeftTokens>& left) const {
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    uint32_t a[4], b[4];
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 2 * kPack) {
      load_matrices<false>(a, &left.rows[16 * warp + lane % 16][lane / 16 * kPack + feature]);
#pragma unroll
      for (int token = 0; token < kTokens; token += 16) {
        load_matrices<false>(b, &rows[lane / 16 * 8 + lane % 8 + token][lane / 8 % 2 * kPack + feature]);
        mma<T>(sums + token / 2, a, b);
        mma<T>(sums + token / 2 + 4, a, b + 2);
      }
    }
  }

  // sums[16 x kHeadSize] += weights[16 x kTokens] tile
  __device__ void add_weighted(float (&sums)[kHeadSize / 2], const uint32_t (&weights)[kTokens / 4]) const {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t b[4];
#pragma unroll
    for (int token = 0; token < kTokens; token += 16) {
#pragma unroll
      for (int feature = 0; feature < kHeadSize; feature += 16) {
        load_matrices<true>(b, &rows[lane % 16 + token][lane / 16 * 8 + feature]);
        mma<T>(sums + feature / 2, weights + token / 4, b);
        mma<T>(sums + feature / 2 + 4, weights + token / 4, b + 2);
      }
    }
  }

  // The same in fp32. A lane's two weights of a row stand for tokens 2t and 2t + 1, so it reads the values of those.
  __device__ void add_weighted(float (&sums)[kHeadSize / 2], const float (&weights)[kTokens / 2]) const {
#pragma unroll
    for (int token = 0; token < kTokens; token += 8) {
      const float* own = weights + token / 2;
      const auto a = bit_cast<Pack<uint32_t, 4>>(Floats<4>{own[0], own[2], own[1], own[3]});
#pragma unroll
      for (int feature = 0; feature < kHeadSize; feature += 8) {
        const auto value = [&](int i) { return rows[token + lane_column() + i][feature + lane_row()]; };
        mma<float>(sums + feature / 2, a.values, bit_cast<Pack<uint32_t, 2>>(Floats<2>{value(0), value(1)}).values);
      }
    }
  }
};

}  // namespace fastpatch
