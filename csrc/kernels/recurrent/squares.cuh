// Matrices of bf16 in memory, and their 16 x 16 squares in a warp's registers, as tensor cores take and give them.
#pragma once

#include "common/launch.cuh"
#include "common/mma.cuh"

namespace fastpatch {

using Bf16 = __nv_bfloat16;
constexpr int kSide = 16;

// Row by row, with a gap that spreads a column over the banks of shared memory.
template <int kRows, int kColumns>
struct alignas(16) RowTile {
  Bf16 values[kRows][kColumns + 8];

  __device__ Bf16* at(int row, int column) { return &values[row][column]; }
};

// In blocks of 8 x 8, so that a warp writes whole lines of global memory from its registers.
template <int kRows, int kColumns>
struct alignas(16) BlockTile {
  Bf16 values[kRows / 8][kColumns / 8][8][8];

  __device__ Bf16* at(unsigned row, unsigned column) { return &values[row / 8][column / 8][row % 8][column % 8]; }
};

// A lane holds eight values of a square. A rounded product can be the left factor of the next one as it is.
using Square = Floats<8>;
using Factor = Pack<uint32_t, 4>;

inline __device__ int lane_index() { return threadIdx.x % kWarpSize; }
inline __device__ int row_of(int value) { return lane_index() / 4 + value / 2 % 2 * 8; }
inline __device__ int column_of(int value) { return lane_index() % 4 * 2 + value % 2 + value / 4 * 8; }

inline __device__ Factor rounded(const Square& square) { return bit_cast<Factor>(narrow<Bf16>(square)); }
inline __device__ Square widened(const Factor& factor) { return widen(bit_cast<Pack<Bf16, 8>>(factor)); }

// The square that has one of these numbers in each row.
inline __device__ Square by_row(const float* numbers) {
  const float upper = numbers[row_of(0)], lower = numbers[row_of(2)];
  return {upper, upper, lower, lower, upper, upper, lower, lower};
}

inline __device__ Square by_column(const float* numbers) {
  const Floats<2> a = load<2>(numbers + column_of(0)), b = load<2>(numbers + column_of(4));
  return {a[0], a[1], a[0], a[1], b[0], b[1], b[0], b[1]};
}

enum class Read { kAsIs, kTransposed };

// Lanes 8i to 8i + 7 name the rows of the block that lies `down` and `across` blocks into the square.
template <Read kRead, class Tile>
__device__ Factor load_blocks(Tile& tile, int row, int column, int down, int across) {
  Factor factor;
  row += 8 * down, column += 8 * across;
  if constexpr (kRead == Read::kAsIs) {
    load_matrices<false>(factor.values, tile.at(row + lane_index() % 8, column));
  } else {
    load_matrices<true>(factor.values, tile.at(column + lane_index() % 8, row));
  }
  return factor;
}

// The square with this corner in the tile, or in its transpose, as the left factor of a product.
template <Read kRead = Read::kAsIs, class Tile>
__device__ Factor left_factor(Tile& tile, int row, int column) {
  return load_blocks<kRead>(tile, row, column, lane_index() / 8 % 2, lane_index() / 16);
}

// Tensor cores take a right factor column by column.
template <Read kRead = Read::kAsIs, class Tile>
__device__ Factor right_factor(Tile& tile, int row, int column) {
  constexpr Read kOther = kRead == Read::kAsIs ? Read::kTransposed : Read::kAsIs;
  return load_blocks<kOther>(tile, column, row, lane_index() / 16, lane_index() / 8 % 2);
}

inline __device__ void add_product(Square& sum, const Factor& left, const Factor& right) {
  mma<Bf16>(sum.values, left.values, right.values), mma<Bf16>(sum.values + 4, left.values, right.values + 2);
}

// A square as a sum of factors, each of which holds what the earlier ones have left out. Three hold all of fp32.
template <int kTerms>
__device__ Pack<Factor, kTerms> split(Square square) {
  Pack<Factor, kTerms> terms;
#pragma unroll
  for (int i = 0; i < kTerms; ++i) terms[i] = rounded(square), square = square + widened(terms[i]) * -1.f;
  return terms;
}

// A sum of products of split squares. Tensor cores round each step toward zero, so the small terms are added apart.
template <int kTerms>
struct ProductSum {
  Square large = {}, small = {};

  template <int kRightTerms>
  __device__ void add(const Pack<Factor, kTerms>& left, const Pack<Factor, kRightTerms>& right) {
#pragma unroll
    for (int j = 0; j < kRightTerms; ++j) {
#pragma unroll
      for (int i = 0; i + j < kTerms; ++i) add_product(i + j ? small : large, left[i], right[j]);
    }
  }

  __device__ void add(const Pack<Factor, kTerms>& left, const Factor& right) { add(left, Pack<Factor, 1>{right}); }
  __device__ Square total() const { return kTerms > 1 ? large + small : large; }
};

template <class Tile>
__device__ void store_square(Tile& tile, int row, int column, const Factor& factor) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<uint32_t*>(tile.at(row + row_of(2 * i), column + column_of(2 * i))) = factor[i];
  }
}

// Some rows of a matrix in global memory. Each starts on 16 bytes, and `columns` is a multiple of 8.
struct Window {
  Bf16* corner;
  int64_t row_stride;
  int rows, columns;  // that exist from the corner on

  __device__ bool has(int row, int column) const { return row < rows && column < columns; }
  __device__ Bf16* at(int row, int column) const { return corner + row * row_stride + column; }
};

// The block starts to fill the tile. What the window lacks becomes zeros.
template <int kThreads, int kRows, int kColumns>
__device__ void start_copy(RowTile<kRows, kColumns>& tile, const Window& window) {
  constexpr int kRowsAtOnce = kThreads * 8 / kColumns;
  const int first_row = threadIdx.x / (kColumns / 8), column = threadIdx.x % (kColumns / 8) * 8;
  const Bf16* source = window.at(first_row, column);
#pragma unroll
  for (int i = 0; i < kRows / kRowsAtOnce; ++i, source += kRowsAtOnce * window.row_stride) {
    const int row = first_row + i * kRowsAtOnce;
    copy_async(tile.at(row, column), source, window.has(row, column));
  }
}

template <int kThreads, class T>
__device__ void start_copy(T& target, const T* source) {
  constexpr int kPieces = sizeof(T) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPieces; first += kThreads) {
    const int piece = first + threadIdx.x;
    if (first + kThreads > kPieces && piece >= kPieces) break;
    copy_async(reinterpret_cast<uint4*>(&target) + piece, reinterpret_cast<const uint4*>(source) + piece, true);
  }
}

}  // namespace fastpatch
