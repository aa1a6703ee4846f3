// One warpgroup feeds tiles. Each of two others multiplies two of a tile's four slabs of columns, and writes them.
#include "common/activation.cuh"
#include "kernels/experts/grouped.h"
#include "kernels/experts/grouped_tiles.cuh"

namespace fastpatch {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize, kWarps = kWarpgroupSize / kWarpSize;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

using Sums = float[2][kMostGranules * kGranule / 2];

// d[64 x 32 kGranules] (+)= a[64 x 16] b^T. An operand that is flipped has the terms of its sums down its slab.
// clang-format off
template <class T, int kGranules, bool kFlipsA, bool kFlipsB>
__device__ void wgmma_granules(float* d, uint64_t a, uint64_t b, bool accumulate) {
#define FASTPATCH_SUMS1 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FASTPATCH_SUMS2 FASTPATCH_FIRST30 ",%30,%31"
#define FASTPATCH_SUMS3 FASTPATCH_FIRST30 FASTPATCH_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FASTPATCH_SUMS4 FASTPATCH_SUMS3 ",%48,%49" FASTPATCH_TEN(5) ",%60,%61,%62,%63"
#define FASTPATCH_SUMS5 FASTPATCH_SUMS4 ",%64,%65,%66,%67,%68,%69" FASTPATCH_TEN(7)
#define FASTPATCH_CASE(granules, columns, type) if constexpr (kGranules == granules) asm volatile( \
    "{ .reg .pred p; setp.ne.b32 p, %82, 0;\nwgmma.mma_async.sync.aligned.m64n" #columns type \
    " {" FASTPATCH_SUMS##granules "}, %80, %81, p, 1, 1, %83, %84; }" \
    : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND32(d, 32), FASTPATCH_BIND16(d, 64) \
    : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(kFlipsA)), "n"(int(kFlipsB)));
#define FASTPATCH_CASES(type) FASTPATCH_CASE(1, 32, type) FASTPATCH_CASE(2, 64, type) FASTPATCH_CASE(3, 96, type) \
    FASTPATCH_CASE(4, 128, type) FASTPATCH_CASE(5, 160, type)
  FASTPATCH_FOR_TYPE(T, FASTPATCH_CASES)
}
// clang-format on

// The tile's first stage has arrived.
template <class T, Operand kOperand, int kGranules>
__device__ __forceinline__ void multiply(Sums& sums, Shared& shared, unsigned use, int steps, int consumer) {
  constexpr bool kFlipsA = kOperand != Operand::kWeight, kFlipsB = kOperand == Operand::kRows;
  const bool releases = threadIdx.x % kWarpSize == 0;
  for (int step = 0; step < steps; ++step, ++use) {
    const Stage& stage = shared.stages[use % kStages];
    const SlabDescriptor a(stage.columns + 2 * consumer * kSlabBytes, kSlabBytes), b(stage.rows, kSlabBytes);
    shared.ring.await(use);
    fence_shared_writes();  // those of cp.async
    wgmma_begin();
#pragma unroll
    for (int term = 0; term < kSlabColumns; term += 16) {
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        wgmma_granules<T, kGranules, kFlipsA, kFlipsB>(sums[slab],
                                                       a.at(slab * kSlabBytes + term * (kFlipsA ? kSlabRowBytes : 2)),
                                                       b.at(term * (kFlipsB ? kSlabRowBytes : 2)), step || term);
      }
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step && releases) shared.ring.release(use - 1);
  }
  wgmma_wait<0>();
  if (releases) shared.ring.release(use - 1);
  pin(sums[0]), pin(sums[1]);
}

inline __device__ char* pack_at(char* slab, int line, int pack) {
  return slab + line * kSlabRowBytes + (pack ^ line % 8) * 16;
}

// Rounds one granule of the sums, and lays it out in shared memory as the result has it.
template <class T, int kFirst = 0>
__device__ __forceinline__ void transpose_granule(const Sums& sums, int granule, char* outgoing) {
  if constexpr (kFirst + 1 < kMostGranules) {
    if (granule > kFirst) return transpose_granule<T, kFirst + 1>(sums, granule, outgoing);
  }
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize % kWarps;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const float* values = sums[part / 2] + 16 * kFirst + part % 2 * 8;
    const auto word = [&](int i) { return narrow_pair<T>(values[2 * i], values[2 * i + 1]); };
    const char* row = pack_at(outgoing, 16 * part + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                 "r"(word(0)), "r"(word(1)), "r"(word(2)), "r"(word(3))
                 : "memory");
  }
}

// Eight threads write a row of a slab, so each has two rows of a granule. They take a granule each to fetch its slots.
template <class T, Operand kOperand>
__device__ void consume(const GroupedParams& p, Shared& shared, int consumer) {
  constexpr bool kIsOuter = kOperand == Operand::kRows;
  const int line = threadIdx.x % kWarpgroupSize / 8, pack = threadIdx.x % 8;
  const bool has_gate = !kIsOuter && p.gate.weights, unsorts = !kIsOuter && !p.x.of_tokens;
  char* outgoing = shared.outgoing[consumer][0];
  Sums sums;
  for (unsigned use = 0;;) {
    shared.ring.await(use);
    const Tile tile = shared.tiles[use % kStages];
    const int steps = __shfl_sync(~0u, tile.steps, 0);  // tells the compiler that it is uniform
    if (!steps) return;
    const int rows = __shfl_sync(~0u, kIsOuter ? min(p.x.width - tile.row, kOuterRows) : tile.slots, 0);

    int slots[2] = {};
    Pack<T, 8> biases[2] = {};
    const auto column_of = [&](int slab) { return slab_column(p, tile, 2 * consumer + slab) + 8 * pack; };
    const auto is_inside = [&](int slab) { return column_of(has_gate ? 0 : slab) < p.columns; };
#pragma unroll
    for (int i = 0; i < 2 * !kIsOuter; ++i) {
      if (has_gate || unsorts) slots[i] = p.groups.order[tile.first + min(pack * kGranule + 16 * i + line, rows - 1)];
      const T* bias = static_cast<const T*>(p.bias) + int64_t(tile.expert) * (p.columns << has_gate);
      biases[i] = load_if<8>(p.bias && tile.expert < p.groups.experts && is_inside(i), bias + column_of(i));
    }

    const auto run = [&](auto granules) {
      multiply<T, kOperand, decltype(granules)::value>(sums, shared, use, steps, consumer);
    };
    switch (((kIsOuter ? kOuterRows : rows) + kGranule - 1) / kGranule) {
      case 1:
        run(std::integral_constant<int, 1>{});
        break;
      case 2:
        run(std::integral_constant<int, 2>{});
        break;
      case 3:
        run(std::integral_constant<int, 3>{});
        break;
      case 4:
        run(std::integral_constant<int, 4>{});
        break;
      default:
        run(std::integral_constant<int, 5>{});
    }
    use += steps;

    float weights[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (has_gate) weights[i] = load_floats<1>(p.gate.weights, slots[i])[0];
    const int64_t first_row = kIsOuter ? int64_t(tile.expert) * p.x.width + tile.row : tile.first;
#pragma unroll(kIsOuter ? kOuterRows / kGranule : 1)
    for (int granule = 0; granule < (kIsOuter ? kOuterRows : rows + kGranule - 1) / kGranule; ++granule) {
      barrier_sync(1 + consumer, kWarpgroupSize);
      transpose_granule<T>(sums, granule, outgoing);
      barrier_sync(1 + consumer, kWarpgroupSize);
      Pack<T, 8> packs[2][2];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        packs[i % 2][i / 2] = load<8>(reinterpret_cast<T*>(pack_at(outgoing, 16 * i + line, pack)));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = granule * kGranule + 16 * i + line;
        const int64_t target = unsorts ? __shfl_sync(~0u, slots[i], granule, 8) : first_row + row;
        auto& [left, right] = packs[i];
        if (!kIsOuter && p.bias)
          left = narrow<T>(widen(left) + widen(biases[0])), right = narrow<T>(widen(right) + widen(biases[1]));
        if (has_gate) {
          const float weight = __shfl_sync(~0u, weights[i], granule, 8);
          left = narrow<T>(activate_as<true>(p.gate.activation, widen(left)).value * widen(right) * weight);
        }
        T* out = static_cast<T*>(p.out) + target * p.columns;
        if (row < rows && is_inside(0)) store(out + column_of(0), left);
        if (row < rows && is_inside(1) && !has_gate) store(out + column_of(1), right);
      }
    }
  }
}

#endif

template <class T, Operand kOperand>
__global__ void __launch_bounds__(kThreads, 1)
    grouped_products_kernel(const __grid_constant__ GroupedParams p, const __grid_constant__ CUtensorMap map) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  if (threadIdx.x == 0) {
    shared.ring.init(kWarpgroupSize + 1, 2 * kWarps);
    fence_shared_writes();
  }
  __syncthreads();
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);
  if (warpgroup == 0) {
    give_up_registers<72>();
    Feeder<kOperand>{p, map, shared}.run();
  } else {
    claim_registers<216>();
    consume<T, kOperand>(p, shared, warpgroup - 1);
  }
#else
  __trap();
#endif
}

// Describes the operand that the copy engine fetches.
bool describe_fetched(CUtensorMap& map, const GroupedParams& p) {
  require_context();
  if (!p.weight) {
    const SlotRows& sorted = p.x.of_tokens ? p.y : p.x;
    return describe(map, {sorted.data, 0, 0, sorted.width}, 1, 1, p.groups.slots, sorted.width, kSlabColumns);
  }
  const int outputs = p.gate.weights ? 2 * p.columns : p.columns;
  const int inner = p.transposed ? outputs : p.x.width, outer = p.transposed ? p.x.width : outputs;
  return describe(map, {p.weight, 0, int64_t(inner) * outer, inner}, 1, p.groups.experts, outer, inner, kSlabColumns);
}

}  // namespace

cudaError_t grouped_products(const GroupedParams& p, cudaStream_t stream) {
  CUtensorMap map;
  if (!describe_fetched(map, p)) return cudaErrorInvalidValue;
  cudaMemsetAsync(p.tickets, 0, sizeof(*p.tickets), stream);
  const Operand operand = !p.weight ? Operand::kRows : p.transposed ? Operand::kTransposedWeight : Operand::kWeight;
  return dispatch_half(p.dtype, [&](auto tag) {
    return dispatch_value<Operand::kWeight, Operand::kTransposedWeight, Operand::kRows>(operand, [&](auto chosen) {
      return launch_with_shared(grouped_products_kernel<typename decltype(tag)::type, decltype(chosen)::value>,
                                multiprocessor_count(), kThreads, kSlabAlignment + sizeof(Shared), stream, p, map);
    });
  });
}

}  // namespace fastpatch
