// Each kernel reads its wide operand once, straight into registers, so it runs at the speed of memory.
//
// A warp works on strips of 16 rows and 32 columns. Lane 4g + t holds the eight columns from 8t on, of rows g and g
// + 8. A product does not care about the order of its terms or of its results, so those registers serve as they are.
#include "common/dropout.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/linear/adapters.h"

namespace fastpatch {
namespace {

constexpr int kStripRows = 16, kStripColumns = 32;
constexpr int kProjectWarps = 8, kExpandWarps = 8, kGradientWarps = 16;
constexpr int kStripsInFlight = 4, kExpandStrips = 2, kPackBlockSize = 256;

__global__ void __launch_bounds__(kPackBlockSize) pack_adapters_kernel(const __grid_constant__ AdapterParams p) {
  await_earlier_kernels();
  const int64_t index = int64_t(blockIdx.x) * kPackBlockSize + threadIdx.x;
  const int rank = index / p.matrices_width, column = index % p.matrices_width;
  if (rank >= p.padded_rank) return;
  int at = 0;
  while (column >= p.sides[at].column + p.sides[at].width) ++at;
  const AdapterSide& side = p.sides[at];
  const int64_t own = column - side.column,
                source = side.is_transposed ? own * p.rank + rank : own + int64_t(rank) * side.width;
  store_floats({p.matrices, p.dtype}, index, rank < p.rank ? load_floats<1>(side.weight, source) : Floats<1>{});
}

#if __CUDA_ARCH__ >= 800

inline __device__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
inline __device__ int lane_column() { return threadIdx.x % 4 * 8; }

struct Strip {
  Pack<uint32_t, 4> halves[2];  // the lane's columns of rows g and g + 8
  int64_t places[2];            // of their first elements

  Strip() = default;

  // Zeros outside the matrix.
  __device__ Strip(const void* matrix, int64_t stride, int rows, int width, int first_row, int first_column) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = first_row + 8 * h + lane_row(), column = first_column + lane_column();
      places[h] = row * stride + column;
      const uint16_t* source = static_cast<const uint16_t*>(matrix) + places[h];
      halves[h] = bit_cast<Pack<uint32_t, 4>>(load_if<8>(row < rows && column < width, source));
    }
  }

  // It leaves the scale to the caller.
  __device__ void drop(const DropoutMask& mask) {
    if (!mask.dropped_levels) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Pack<uint32_t, 4> kept = mask.kept(places[h]);
#pragma unroll
      for (int j = 0; j < 4; ++j) halves[h][j] &= kept[j];
    }
  }

  // sums[j] += a[16 x 16] strip, of which a lane gets its own columns 2j and 2j + 1, of rows g and g + 8.
  template <class T, int kCount>
  __device__ void multiply(const uint32_t (*a)[4], float (*sums)[4][4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t b[2] = {transpose_matrix(halves[0][j]), transpose_matrix(halves[1][j])};
#pragma unroll
      for (int i = 0; i < kCount; ++i) mma<T>(sums[i][j], a[i], b);
    }
  }
};

inline __device__ Strip matrix_strip(const AdapterParams& p, const AdapterSide& side, int first_rank, int column) {
  const uint16_t* matrix = static_cast<const uint16_t*>(p.matrices) + side.column;
  return {matrix, p.matrices_width, p.padded_rank, side.width, first_rank, column};
}

// 16 rows and 16 ranks of `hidden`, as the left operand of a product.
inline __device__ void load_hidden(uint32_t (&a)[4], const AdapterParams& p, const AdapterSide& side, int first_row,
                                   int first_rank) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = first_row + i % 2 * 8 + lane_row(), rank = first_rank + i / 2 * 8 + threadIdx.x % 4 * 2;
    a[i] = row < p.rows ? static_cast<const uint32_t*>(side.hidden)[(row * p.hidden_width + rank) / 2] : 0;
  }
}

// A block has 16 rows and 16 ranks of one side, and its warps share the columns.
template <class T>
__device__ void project(const AdapterParams& p) {
  __shared__ float parts[kProjectWarps][kStripRows][kRankStep + 1];
  const int steps = p.padded_rank / kRankStep, warp = threadIdx.x / kWarpSize;
  const int first_rank = blockIdx.x % steps * kRankStep, first_row = blockIdx.x / steps / p.count * kStripRows;
  const AdapterSide& side = p.sides[blockIdx.x / steps % p.count];
  await_earlier_kernels();
  const DropoutMask mask(side.dropout);
  float sums[2][4] = {};
  constexpr int kSpan = kStripsInFlight * kStripColumns;
  for (int first = warp * kSpan; first < side.width; first += kProjectWarps * kSpan) {
    Strip x[kStripsInFlight], matrix[kStripsInFlight];
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
      x[k] = {side.rows, side.width, p.rows, side.width, first_row, first + k * kStripColumns};
      matrix[k] = matrix_strip(p, side, first_rank, first + k * kStripColumns);
    }
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
      x[k].drop(mask);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const auto &upper = x[k].halves[0], &lower = x[k].halves[1];
        const uint32_t a[4] = {upper[j], lower[j], upper[j + 1], lower[j + 1]};
#pragma unroll
        for (int h = 0; h < 2; ++h) mma<T>(sums[h], a, &matrix[k].halves[h][j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    parts[warp][i / 2 % 2 * 8 + lane_row()][i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
  __syncthreads();
  static_assert(kProjectWarps * kWarpSize == kStripRows * kRankStep);
  const int row = threadIdx.x / kRankStep, rank = threadIdx.x % kRankStep;
  float total = 0;
#pragma unroll
  for (int w = 0; w < kProjectWarps; ++w) total += parts[w][row][rank];
  T* hidden = static_cast<T*>(side.hidden) + int64_t(first_row + row) * p.hidden_width + first_rank;
  if (first_row + row < p.rows) hidden[rank] = T(total * side.scale * dropout_scale(mask.dropped_levels));
}

// A warp has kExpandStrips strips, one above the other.
template <class T>
__device__ void expand(const AdapterParams& p, bool share_rows, int blocks_across) {
  constexpr int kBlockColumns = kExpandWarps * kStripColumns;
  const int first_row = blockIdx.x / blocks_across * kExpandStrips * kStripRows;
  int first_side = 0, block = blockIdx.x % blocks_across;
  while (block >= ceil_div(p.sides[first_side].width, kBlockColumns)) {
    block -= ceil_div(p.sides[first_side++].width, kBlockColumns);
  }
  const AdapterSide& target = p.sides[first_side];
  const int column = block * kBlockColumns + threadIdx.x / kWarpSize * kStripColumns;
  await_earlier_kernels();
  if (column >= target.width) return;
  Strip bases[kExpandStrips];
#pragma unroll
  for (int s = 0; s < kExpandStrips; ++s) {
    bases[s] = {target.rows, target.width, p.rows, target.width, first_row + s * kStripRows, column};
  }
  Floats<8> updates[kExpandStrips][2] = {};
  for (int at = first_side; at < (share_rows ? p.count : first_side + 1); ++at) {
    const AdapterSide& side = p.sides[at];
    float sums[kExpandStrips][4][4] = {};
    for (int rank = 0; rank < p.padded_rank; rank += kRankStep) {
      uint32_t hidden[kExpandStrips][4];
#pragma unroll
      for (int s = 0; s < kExpandStrips; ++s) load_hidden(hidden[s], p, side, first_row + s * kStripRows, rank);
      matrix_strip(p, side, rank, column).multiply<T, kExpandStrips>(hidden, sums);
    }
    const DropoutMask mask(side.dropout);
#pragma unroll
    for (int i = 0; i < 2 * kExpandStrips; ++i) {
      const int s = i / 2, h = i % 2;
      Floats<8> update;
#pragma unroll
      for (int c = 0; c < 8; ++c) update[c] = sums[s][c / 2][2 * h + c % 2];
      updates[s][h] = updates[s][h] + (mask.dropped_levels ? update * mask.factors(bases[s].places[h]) : update);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kExpandStrips; ++i) {
    const int s = i / 2, h = i % 2;
    if (first_row + 8 * i + lane_row() >= p.rows || column + lane_column() >= target.width) continue;
    const Floats<8> sum = widen(bit_cast<Pack<T, 8>>(bases[s].halves[h])) + updates[s][h];
    store(static_cast<T*>(target.out) + bases[s].places[h], narrow<T>(sum));
  }
}

// A block has 32 columns and 16 ranks of one side, and its warps share the rows.
template <class T>
__device__ void sum_over_rows(const AdapterParams& p) {
  __shared__ float parts[kGradientWarps][kRankStep][kStripColumns + 1];
  const int steps = p.padded_rank / kRankStep, warp = threadIdx.x / kWarpSize;
  const int first_rank = blockIdx.x % steps * kRankStep;
  int at = 0, block = blockIdx.x / steps;
  while (block >= ceil_div(p.sides[at].width, kStripColumns)) block -= ceil_div(p.sides[at++].width, kStripColumns);
  const AdapterSide& side = p.sides[at];
  const int first_column = block * kStripColumns;
  await_earlier_kernels();
  const DropoutMask mask(side.dropout);
  float sums[1][4][4] = {};
  constexpr int kSpan = kStripsInFlight * kStripRows;
  for (int first = warp * kSpan; first < p.rows; first += kGradientWarps * kSpan) {
    Strip x[kStripsInFlight];
    uint32_t hidden[kStripsInFlight][4];
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
      x[k] = {side.rows, side.width, p.rows, side.width, first + k * kStripRows, first_column};
      load_hidden(hidden[k], p, side, first + k * kStripRows, first_rank);
    }
#pragma unroll
    for (int k = 0; k < kStripsInFlight; ++k) {
      const uint32_t transposed[1][4] = {{transpose_matrix(hidden[k][0]), transpose_matrix(hidden[k][2]),
                                          transpose_matrix(hidden[k][1]), transpose_matrix(hidden[k][3])}};
      x[k].drop(mask);
      x[k].template multiply<T, 1>(transposed, sums);
    }
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    parts[warp][i / 2 % 2 * 8 + lane_row()][lane_column() + i / 4 * 2 + i % 2] = sums[0][i / 4][i % 4];
  }
  __syncthreads();
  static_assert(kGradientWarps * kWarpSize == kRankStep * kStripColumns);
  const int rank = side.is_transposed ? threadIdx.x % kRankStep : threadIdx.x / kStripColumns;
  const int column = side.is_transposed ? threadIdx.x / kRankStep : threadIdx.x % kStripColumns;
  Floats<1> total = {};
#pragma unroll
  for (int w = 0; w < kGradientWarps; ++w) total[0] += parts[w][rank][column];
  const int64_t own_rank = first_rank + rank, own_column = first_column + column;
  if (own_rank >= p.rank || own_column >= side.width) return;
  const int64_t place = side.is_transposed ? own_column * p.rank + own_rank : own_rank * side.width + own_column;
  store_floats(side.weight, place, total * dropout_scale(mask.dropped_levels));
}

#endif

template <class T>
__global__ void __launch_bounds__(kProjectWarps* kWarpSize)
    project_to_rank_kernel(const __grid_constant__ AdapterParams p) {
#if __CUDA_ARCH__ >= 800
  project<T>(p);
#endif
}

template <class T>
__global__ void __launch_bounds__(kExpandWarps* kWarpSize, 2)
    expand_from_rank_kernel(const __grid_constant__ AdapterParams p, bool share_rows, int blocks_across) {
#if __CUDA_ARCH__ >= 800
  expand<T>(p, share_rows, blocks_across);
#endif
}

template <class T>
__global__ void __launch_bounds__(kGradientWarps* kWarpSize)
    adapter_gradients_kernel(const __grid_constant__ AdapterParams p) {
#if __CUDA_ARCH__ >= 800
  sum_over_rows<T>(p);
#endif
}

// The blocks that cover the first `count` sides, if each takes this many columns.
int blocks_across(const AdapterParams& p, int count, int columns) {
  int blocks = 0;
  for (int at = 0; at < count; ++at) blocks += ceil_div(p.sides[at].width, columns);
  return blocks;
}

}  // namespace

cudaError_t pack_adapters(const AdapterParams& p, cudaStream_t stream) {
  const unsigned grid = grid_of(ceil_div(int64_t(p.padded_rank) * p.matrices_width, kPackBlockSize));
  return launch_early(pack_adapters_kernel, grid, kPackBlockSize, stream, p);
}

cudaError_t project_to_rank(const AdapterParams& p, cudaStream_t stream) {
  const unsigned grid = grid_of(ceil_div(p.rows, kStripRows) * p.count * (p.padded_rank / kRankStep));
  return dispatch_half(p.dtype, [&](auto tag) {
    return launch_early(project_to_rank_kernel<typename decltype(tag)::type>, grid, kProjectWarps * kWarpSize, stream,
                        p);
  });
}

cudaError_t expand_from_rank(const AdapterParams& p, bool share_rows, cudaStream_t stream) {
  const int across = blocks_across(p, share_rows ? 1 : p.count, kExpandWarps * kStripColumns);
  const unsigned grid = grid_of(ceil_div(p.rows, kExpandStrips * kStripRows) * across);
  return dispatch_half(p.dtype, [&](auto tag) {
    return launch_early(expand_from_rank_kernel<typename decltype(tag)::type>, grid, kExpandWarps * kWarpSize, stream,
                        p, share_rows, across);
  });
}

cudaError_t adapter_gradients(const AdapterParams& p, cudaStream_t stream) {
  const unsigned grid = blocks_across(p, p.count, kStripColumns) * (p.padded_rank / kRankStep);
  return dispatch_half(p.dtype, [&](auto tag) {
    return launch_early(adapter_gradients_kernel<typename decltype(tag)::type>, grid, kGradientWarps * kWarpSize,
                        stream, p);
  });
}

}  // namespace fastpatch
