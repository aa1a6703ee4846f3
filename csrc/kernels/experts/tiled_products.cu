// Grouped products on the linear op's main loop. A block takes a tile of outputs for some slots of one group.
//
// The grid has room for any sizes of the groups, and the blocks that are left over return at once.
#include "common/group.cuh"
#include "kernels/experts/grouped.h"
#include "kernels/experts/tiled_readers.cuh"

namespace fastpatch {
namespace {

struct RowTile {
  int expert, first, slots;  // It has no slots if there is no such tile.
};

// For a whole block. Each thread counts the tiles of one group.
template <int kRows, int kThreads>
__device__ RowTile find_tile(const SlotGroups& groups, int number) {
  __shared__ int scratch[kThreads / kWarpSize];
  __shared__ RowTile found;
  if (threadIdx.x == 0) found = {};
  for (int first = 0, total; first <= groups.experts && number >= 0; first += kThreads, number -= total) {
    const int group = first + threadIdx.x, start = groups.starts[min(group, groups.experts + 1)];
    const int slots = groups.starts[min(group + 1, groups.experts + 1)] - start, tiles = (slots + kRows - 1) / kRows;
    const int place = number + tiles - Group<>{kThreads}.inclusive_sum(tiles, false, total, scratch);
    if (place >= 0 && place < tiles) found = {group, start + place * kRows, min(slots - place * kRows, kRows)};
    __syncthreads();
  }
  return found;
}

// A warp's outputs are neighbours, but for a gate that pairs the product's halves: then it has eight of each.
struct WarpOutputs {
  int sides[2];  // Those that do not exist repeat the last that do.
  bool exists[2];

  __device__ WarpOutputs(const TiledParams& p, int number) {
    const bool is_halved = p.has_gate && !p.gate.interleaved;
    const int outputs = p.experts.outputs;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      sides[side] = is_halved ? 8 * number + side * outputs / 2 : kWarpOutputs * number + 8 * side;
      exists[side] = is_halved ? 8 * number < outputs / 2 : sides[side] < outputs;
      if (!exists[side]) sides[side] = max(outputs - 16 + 8 * side, 0);
    }
  }
};

// Rounded products wait in shared memory, a row for each slot, so that each thread can write 16 bytes.
template <class Product>
struct Outgoing {
  using T = typename Product::T;
  static constexpr int kPitch = Product::kOutputs + 8;
  static_assert(Product::kRows * kPitch * sizeof(T) <= Product::kSharedBytes);

  const TiledParams& p;
  const RowTile& tile;
  T* values;

  __device__ void put(const Product& product, const WarpOutputs& outputs) const {
    const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
    const bool has_expert = tile.expert < p.experts.count;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int64_t place = int64_t(tile.expert) * p.experts.outputs + outputs.sides[side] + g;
      const float scale = product.reader.output_scale(side),
                  bias = p.bias && has_expert ? load_floats<1>(p.bias, place)[0] : 0.f;
      T* column = values + threadIdx.x / kWarpSize * kWarpOutputs + 8 * side + g;
#pragma unroll
      for (int i = 0; i < Product::kRows / 4; ++i)
        column[(i / 2 * 8 + 2 * t + i % 2) * kPitch] =
            has_expert ? product.sums[i / 2 * 4 + 2 * side + i % 2] * scale + bias : 0.f;
    }
  }

  // A thread takes the outputs of one warp, in one row at a time.
  __device__ void write(int first_number) const {
    const int part = threadIdx.x % Product::kWarps;
    const WarpOutputs outputs(p, first_number + part);
#pragma unroll 1
    for (int row = threadIdx.x / Product::kWarps; row < tile.slots && outputs.exists[0]; row += kWarpSize) {
      const int slot = p.groups.order[tile.first + row];
      const float weight = p.weights ? load_floats<1>(p.weights, slot)[0] : 1.f;
      const T* source = values + row * kPitch + part * kWarpOutputs;
      T* out =
          static_cast<T*>(p.out) + int64_t(p.of_tokens ? tile.first + row : slot) * (p.experts.outputs >> p.has_gate);
      const Floats<8> left = widen(load<8>(source)), right = widen(load<8>(source + 8));
      if (p.has_gate) {
        Floats<8> result;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const Floats<8>& pairs = i < 4 ? left : right;
          const bool is_mixed = p.gate.interleaved;
          result[i] = gated(p.gate, is_mixed ? pairs[i % 4 * 2] : left[i], is_mixed ? pairs[i % 4 * 2 + 1] : right[i]);
        }
        store(out + 8 * (first_number + part), narrow<T>(result * weight));
      } else {
        store(out + outputs.sides[0], narrow<T>(left * weight));
        if (outputs.exists[1]) store(out + outputs.sides[1], narrow<T>(right * weight));
      }
    }
  }
};

template <class Product>
__device__ void multiply_tile(const TiledParams& p, unsigned across) {
  using T = typename Product::T;
  extern __shared__ __align__(16) char shared[];
  const RowTile tile = find_tile<Product::kRows, Product::kThreads>(p.groups, blockIdx.x / across);
  if (!tile.slots) return;
  const int first_number = blockIdx.x % across * Product::kWarps;
  const WarpOutputs outputs(p, first_number + threadIdx.x / kWarpSize);
  Product product(p.experts.element, shared);
  product.reader.aim_at(p.experts, min(tile.expert, p.experts.count - 1), outputs.sides);
  const auto row_of = [&](int i) {
    const int row = p.of_tokens ? p.groups.order[tile.first + i] / p.groups.slots_per_token : tile.first + i;
    return static_cast<const T*>(p.x.data) + int64_t(row) * p.experts.inputs;
  };
  const int inputs = p.experts.inputs;
  __builtin_assume(inputs > 0);  // or the compiler has each warpgroup product wait for the one before
  product.run(row_of, tile.slots, 0, inputs);
  const Outgoing<Product> outgoing{p, tile, reinterpret_cast<T*>(shared)};
  __syncthreads();
  outgoing.put(product, outputs);
  __syncthreads();
  outgoing.write(first_number);
}

template <class Product>
__global__ void __launch_bounds__(Product::kThreads, 512 / Product::kThreads)
    tiled_products_kernel(const __grid_constant__ TiledParams p, unsigned across) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  multiply_tile<Product>(p, across);
#elif __CUDA_ARCH__ >= 800
  if constexpr (Product::kIsForHopper) {
    __trap();
  } else {
    multiply_tile<Product>(p, across);
  }
#else
  __trap();
#endif
}

template <class Product>
cudaError_t launch(const TiledParams& p, cudaStream_t stream) {
  constexpr int kStaticBytes = 128;
  static_assert(Product::kSharedBytes + kStaticBytes <=
                (Product::kIsForHopper ? kHopperSharedBytes : kPortableSharedBytes));
  const int64_t across = ceil_div(p.experts.outputs, Product::kOutputs);
  const int64_t down = std::min(p.groups.slots, p.groups.slots / Product::kRows + p.groups.experts + 1);
  return launch_with_shared(tiled_products_kernel<Product>, grid_of(down * across), Product::kThreads,
                            Product::kSharedBytes, stream, p, unsigned(across));
}

}  // namespace

cudaError_t tiled_products(const TiledParams& p, bool is_for_hopper, cudaStream_t stream) {
  return dispatch_experts(p.x.dtype, p.experts.element, [&](auto tag, auto layout) {
    constexpr ExpertLayout kLayout = decltype(layout)::value;
    using Reader = ExpertTileReader<typename decltype(tag)::type, kLayout>;
    if constexpr (kLayout != ExpertLayout::kRows && kLayout != ExpertLayout::kColumns) {
      if (is_for_hopper) return launch<TileProduct<Reader, 128, 16, true>>(p, stream);
    }
    return launch<TileProduct<Reader, 64, 8, false>>(p, stream);
  });
}

}  // namespace fastpatch
