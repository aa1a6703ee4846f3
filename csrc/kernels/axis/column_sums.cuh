// For kernels whose threads each walk down eight columns of a matrix, and may sum them on the way.
#pragma once

#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/axis/column_sums.h"

namespace fastpatch {

constexpr int kColumnsEach = 8;
using Columns = Floats<kColumnsEach>;

// Eight elements whose type is known only at run time. Unlike load_floats(), it loads without a branch, so that
// several loads are in flight at once. They are zeros if unwanted or absent.
struct PendingColumns {
  Floats<4> halves[2];

  __device__ void fetch(Array array, int64_t index, bool wanted) {
    const auto* source = reinterpret_cast<const float*>(static_cast<char*>(array.data) + index * size_of(array.dtype));
    halves[0] = load_if<4>(wanted && array, source);
    halves[1] = load_if<4>(wanted && array && array.dtype == DType::kFloat32, source + 4);
  }

  __device__ Columns as(DType dtype) const {
    if (dtype == DType::kBFloat16) return widen(bit_cast<Pack<__nv_bfloat16, kColumnsEach>>(halves[0]));
    if (dtype == DType::kFloat16) return widen(bit_cast<Pack<__half, kColumnsEach>>(halves[0]));
    return bit_cast<Columns>(*this);
  }
};

// The block's threads form rows of `threads_across`. This adds up their sums, and calls write(column, total) for each
// of the block's columns. The whole block must call it.
template <int kBlockSize, class Writer>
__device__ void sum_down_block(const Columns& sums, int threads_across, Columns (&shared)[kBlockSize], Writer write) {
  __syncthreads();
  shared[threadIdx.x] = sums;
  __syncthreads();
  const int width = threads_across * kColumnsEach;
  for (int column = threadIdx.x; column < width; column += kBlockSize) {
    float total = 0.f;
#pragma unroll 4
    for (int i = column; i < kBlockSize * kColumnsEach; i += width) total += reinterpret_cast<float*>(shared)[i];
    write(column, total);
  }
}

// Cuts a matrix into strips of columns, and deals each strip's rows out to `parts` blocks, a batch at a time.
template <int kAcross, int kRowsEach>
struct StripWalk {
  static constexpr int kBlockSize = 256, kThreadsAcross = kAcross, kRows = kRowsEach;
  static constexpr int kStripWidth = kAcross * kColumnsEach, kThreadsDown = kBlockSize / kAcross;
  static constexpr int kBatch = kThreadsDown * kRows;

  int strips, parts;

  static StripWalk of(int width, int parts) { return {int(ceil_div(width, kStripWidth)), parts}; }

  // As many parts as give each multiprocessor this many blocks, or else each block one batch.
  static int parts_for(int64_t rows, int width, int blocks_each) {
    const int64_t filling = std::max<int64_t>(blocks_each * multiprocessor_count() / ceil_div(width, kStripWidth), 1);
    return int(std::min(filling, ceil_div(rows, kBatch)));
  }

  unsigned grid() const { return grid_of(int64_t(strips) * parts); }

  __device__ int part() const { return blockIdx.x / strips; }
  __device__ int strip_start() const { return blockIdx.x % strips * kStripWidth; }
  __device__ int column() const { return strip_start() + threadIdx.x % kAcross * kColumnsEach; }
  // In each batch a thread takes kRows rows, kThreadsDown apart.
  __device__ int64_t first_row() const { return int64_t(part()) * kBatch + threadIdx.x / kAcross; }
  __device__ int64_t step() const { return int64_t(parts) * kBatch; }
};

}  // namespace fastpatch
