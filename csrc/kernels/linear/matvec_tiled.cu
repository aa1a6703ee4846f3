// Linear layers on packed weights, for more rows than the matrix-vector kernel is fast at.
//
// The work is a sequence of stages: all those of one tile, then those of the next. Each block takes an equal span of
// it, so that all multiprocessors are busy whatever the shapes. The blocks that share a tile leave their sums in its
// slots, and a second kernel adds those up in order and runs the epilogue.
#include "common/tensor_map.cuh"
#include "kernels/linear/matvec_epilogue.cuh"
#include "kernels/linear/matvec_launch.h"
#include "kernels/linear/tile_product.cuh"

namespace fastpatch {
namespace {

constexpr int kFinishThreads = 256;

// Tiles that have the same outputs are neighbours. The layers lie side by side in the columns of a slot, each padded to
// whole tiles.
struct TileGrid {
  int span, stages;  // of a block, and of a tile
  int row_shift, output_shift, row_tiles, tiles;
  int columns, first_columns[kMostMatvecLayers];
  float* slots;

  __device__ int layer_of(int column) const {
    int layer = 0;
#pragma unroll
    for (int i = 1; i < kMostMatvecLayers; ++i) layer += column >= first_columns[i];
    return layer;
  }
  __device__ unsigned first_block(int tile) const { return unsigned(tile * stages) / span; }
  __device__ unsigned last_block(int tile) const { return unsigned(tile * stages + stages - 1) / span; }
};

template <class Product>
__device__ void store_sums(const MatvecParams& p, const TileGrid& grid, const Product& product,
                           const MatvecLayer& layer, int slot, int first_row, int column, int output) {
  using T = typename Product::T;
  const float scales[2] = {product.reader.output_scale(0), product.reader.output_scale(1)};
  first_row += threadIdx.x % 4 * 2;
  const auto for_rows = [&](auto write) {
#pragma unroll
    for (int i = 0; i < Product::kRows / 4; ++i) {
      const int row = first_row + i / 2 * 8 + i % 2, at = i / 2 * 4 + i % 2;
      if (row < p.rows) write(row, Floats<2>{product.sums[at] * scales[0], product.sums[at + 2] * scales[1]});
    }
  };
  if (output >= layer.outputs) return;
  if (grid.slots) {
    float* target = grid.slots + int64_t(slot) * p.rows * grid.columns + column;
    return for_rows([&](int row, Floats<2> sums) { store(target + int64_t(row) * grid.columns, sums); });
  }
  const T* bias = static_cast<const T*>(layer.bias);
  const Floats<2> biases = bias ? Floats<2>{float(bias[output]), float(bias[output + 1])} : Floats<2>{};
  T* target = static_cast<T*>(layer.out.data) + output;
  for_rows([&](int row, Floats<2> sums) { store(target + row * layer.out.stride, narrow<T>(sums + biases)); });
}

template <class Product>
__device__ void multiply_span(const MatvecParams& p, const TileGrid& grid, const CUtensorMap& map, void* shared) {
  using T = typename Product::T;
  const int begin = blockIdx.x * grid.span, end = min(begin + grid.span, grid.tiles * grid.stages);
  Product product(p.element, shared);
#pragma unroll 1
  for (int tile = unsigned(begin) / grid.stages; tile * grid.stages < end; ++tile) {
    const int first = max(begin - tile * grid.stages, 0) * Product::kDepth;
    const int stop = min(min(end - tile * grid.stages, grid.stages) * Product::kDepth, p.inputs);
    const int across = unsigned(tile) / grid.row_tiles, first_row = (tile - across * grid.row_tiles) * Product::kRows;
    const int number = grid.layer_of(across * Product::kOutputs);
    const MatvecLayer& layer = p.layers[number];
    const int column = across * Product::kOutputs + threadIdx.x / 4 * 2, output = column - grid.first_columns[number];
    product.reader.aim(layer.weight, min(output, layer.outputs - 1), min(output + 1, layer.outputs - 1), p.inputs,
                       p.inputs / 8 * p.element.bits());
    product.reader.kind = &p.layers[0].weight;
    if (tile * grid.stages <= begin) {
      product.reader.prefetch(first), product.reader.prefetch_scales(first);
      if (Product::kIsForHopper && threadIdx.x == 0) prefetch_map(map);
      await_earlier_kernels();
    }
    const int rows = min(p.rows - first_row, Product::kRows);
    if constexpr (Product::kIsForHopper) {
      product.run(MappedRows{map, first_row}, rows, first, stop);
    } else {
      const T* x = static_cast<const T*>(p.x.data) + int64_t(first_row) * p.inputs;
      product.run([&](int row) { return x + int64_t(row) * p.inputs; }, rows, first, stop);
    }
    store_sums(p, grid, product, layer, blockIdx.x - grid.first_block(tile), first_row, column, output);
  }
  if (threadIdx.x == 0) prefetch_upcoming(p);
}

template <class Product>
__global__ void __launch_bounds__(Product::kThreads, 1)
    tiles_kernel(const __grid_constant__ MatvecParams p, const __grid_constant__ TileGrid grid,
                 const __grid_constant__ CUtensorMap map) {
  extern __shared__ __align__(16) char shared[];
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  multiply_span<Product>(p, grid, map, shared);
#elif __CUDA_ARCH__ >= 800
  if constexpr (Product::kIsForHopper) {
    __trap();
  } else {
    multiply_span<Product>(p, grid, map, shared);
  }
#else
  __trap();
#endif
}

// The sums of N neighbouring columns of a row, over the slots of their tile.
template <int N>
class SlotSum {
 public:
  // Needs no earlier kernel to have ended.
  __device__ SlotSum(const MatvecParams& p, const TileGrid& grid, int row, int column, bool exists)
      : first(grid.slots + int64_t(row) * grid.columns + column), pitch(int64_t(p.rows) * grid.columns) {
    const int tile = (column >> grid.output_shift) * grid.row_tiles + (row >> grid.row_shift);
    count = exists ? grid.last_block(tile) - grid.first_block(tile) + 1 : 0;
  }

  // Reads several at a time, so that their latencies overlap.
  template <int kBatch>
  __device__ Floats<N> total() const {
    Floats<N> sums = {};
#pragma unroll 1
    for (int done = 0; done < count; done += kBatch) {
      Floats<N> parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) parts[i] = load_if<N>(done + i < count, first + (done + i) * pitch);
#pragma unroll
      for (const Floats<N>& part : parts) sums = sums + part;
    }
    return sums;
  }

 private:
  const float* first;
  int64_t pitch;
  int count;
};

// For any epilogue. A thread takes one output of one row.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    finish_outputs_kernel(const __grid_constant__ MatvecParams p, const __grid_constant__ TileGrid grid, int pair_tiles,
                          unsigned row_blocks) {
  const int row = blockIdx.x / row_blocks, side = threadIdx.x / kTilePairs % 2;
  const int pair_tile = ((blockIdx.x - row * row_blocks) * kFinishThreads + threadIdx.x) / kTileOutputs;
  const OutputPair pair(p, min(pair_tile, pair_tiles - 1), threadIdx.x % kTilePairs);
  const TileOutput at = side ? pair.sides[1] : pair.sides[0];
  const bool exists = pair_tile < pair_tiles && at.output < p.layers[at.layer].outputs;
  const SlotSum<1> sum(p, grid, row, grid.first_columns[at.layer] + at.output, exists);
  OutputEpilogue<T, false> epilogue;
  epilogue.aim(p, at, row, exists);
  await_earlier_kernels();
  epilogue.load(p, at, row);
  epilogue.finish(p, side, sum.total<10>()[0]);
}

// Several times as fast, for launches that has_plain_epilogue(). A thread takes four outputs of one row.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    finish_packs_kernel(const __grid_constant__ MatvecParams p, const __grid_constant__ TileGrid grid,
                        unsigned row_blocks) {
  const bool is_gated = p.epilogue == Epilogue::kGate;
  const int row = blockIdx.x / row_blocks,
            column = ((blockIdx.x - row * row_blocks) * kFinishThreads + threadIdx.x) * 4;
  const int number = grid.layer_of(column), output = column - grid.first_columns[number];
  const MatvecLayer& layer = p.layers[number];
  const bool exists = output < layer.outputs && !(is_gated && number);
  const SlotSum<4> sum(p, grid, row, column, exists), up_sum(p, grid, row, column + grid.first_columns[1], is_gated);
  await_earlier_kernels();
  if (!exists) return;
  const auto write = [&](const MatvecOutput& matrix, Floats<4> values) {
    const Pack<T, 4> rounded = narrow<T>(values);
    store(static_cast<T*>(matrix.data) + row * matrix.stride + output, rounded);
    return widen(rounded);
  };
  const auto optional = [&](const void* operand, int64_t start) {
    return widen(load_if<4>(operand, static_cast<const T*>(operand) + start + output));
  };
  const bool adds = p.epilogue == Epilogue::kAdd && layer.result.data;
  const Floats<4> bias = optional(layer.bias, 0);
  const Floats<4> other = is_gated ? optional(p.layers[1].bias, 0) + up_sum.total<2>()
                                   : optional(adds ? p.residual : nullptr, int64_t(row) * layer.outputs);
  Floats<4> values = write(layer.out, sum.total<5>() + bias);
  if (!layer.result.data) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = adds ? values[i] + other[i] : activated(p.activation, values[i]);
  write(layer.result, is_gated ? values * write(p.layers[1].out, other) : values);
}

// Whether it needs only biases, a residual or an activation, all on aligned packs of four.
bool has_plain_epilogue(const MatvecParams& p) {
  bool is_plain = p.epilogue != Epilogue::kRotate;
  for (const MatvecLayer& layer : p.layers) {
    const auto addresses = uintptr_t(layer.bias) | uintptr_t(layer.out.data) | uintptr_t(layer.result.data);
    is_plain &= addresses % 8 == 0 && (layer.outputs | layer.out.stride | layer.result.stride) % 4 == 0;
    is_plain &= !layer.adapter.rank && !layer.scaled.data && !layer.cache.data;
  }
  return is_plain;
}

template <class T>
cudaError_t finish_tiles(const MatvecParams& p, const TileGrid& grid, cudaStream_t stream) {
  if (has_plain_epilogue(p)) {
    const unsigned each =
        ceil_div(p.epilogue == Epilogue::kGate ? grid.first_columns[1] : grid.columns, 4 * kFinishThreads);
    return launch_early(finish_packs_kernel<T>, grid_of(int64_t(each) * p.rows), kFinishThreads, stream, p, grid, each);
  }
  const int pair_tiles = matvec_tile_count(p);
  const unsigned each = ceil_div(pair_tiles * kTileOutputs, kFinishThreads);
  return launch_early(finish_outputs_kernel<T>, grid_of(int64_t(each) * p.rows), kFinishThreads, stream, p, grid,
                      pair_tiles, each);
}

template <class Product>
cudaError_t launch_tiles(MatvecParams p, const MatvecTiling& tiling, cudaStream_t stream) {
  TileGrid grid = {tiling.span, int(ceil_div(p.inputs, Product::kDepth)), __builtin_ctz(Product::kRows),
                   __builtin_ctz(Product::kOutputs), int(ceil_div(p.rows, Product::kRows))};
  for (int i = 0; i < kMostMatvecLayers; ++i) {
    grid.first_columns[i] = grid.columns;
    grid.columns += ceil_div(p.layers[i].outputs, Product::kOutputs) * Product::kOutputs;
  }
  const int64_t tiles = int64_t(grid.columns / Product::kOutputs) * grid.row_tiles;
  grid.tiles = tiles, grid.slots = tiling.slots;
  // Python has made the same plan, to allocate the slots.
  const int64_t slots = grid.span % grid.stages == 0   ? 1
                        : grid.stages % grid.span == 0 ? grid.stages / grid.span
                                                       : ceil_div(grid.stages - 1, grid.span) + 1;
  const bool has_room = grid.slots ? slots * p.rows * grid.columns <= tiling.slots_size : slots == 1;
  if (!has_room || tiles * grid.stages + grid.span > INT32_MAX) return cudaErrorInvalidValue;
  const int blocks = ceil_div(tiles * grid.stages, grid.span);
  share_upcoming(p, blocks);
  CUtensorMap map = {};
  if (Product::kIsForHopper) {
    require_context();
    if (!describe(map, {p.x.data, 0, 0, p.inputs}, 1, 1, p.rows, p.inputs, Product::kRows))
      return cudaErrorInvalidValue;
  }
  const cudaError_t status = launch_early_with_shared(tiles_kernel<Product>, blocks, Product::kThreads,
                                                      Product::kSharedBytes, stream, p, grid, map);
  return status || !grid.slots ? status : finish_tiles<typename Product::T>(p, grid, stream);
}

template <class Reader>
cudaError_t launch_for_reader(const MatvecParams& p, const MatvecTiling& tiling, cudaStream_t stream) {
  if (!tiling.is_for_hopper) return launch_tiles<TileProduct<Reader, 64, 8, false>>(p, tiling, stream);
  if (tiling.outputs == 128) {
    return dispatch_value<32, 64>(tiling.rows, [&](auto rows) {
      return launch_tiles<TileProduct<Reader, decltype(rows)::value, 8, true>>(p, tiling, stream);
    });
  }
  return dispatch_value<16, 32, 64, 128>(tiling.rows, [&](auto rows) {
    return launch_tiles<TileProduct<Reader, decltype(rows)::value, 16, true>>(p, tiling, stream);
  });
}

}  // namespace

cudaError_t matvec_tiled(const MatvecParams& p, const MatvecTiling& tiling, cudaStream_t stream) {
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return dispatch_value<4, 8>(p.element.bits(), [&](auto bits) {
      return launch_for_reader<TileReader<typename decltype(tag)::type, decltype(bits)::value>>(p, tiling, stream);
    });
  });
}

}  // namespace fastpatch
