// One warp feeds tiles through the copy engine. Two warpgroups take them in turn, so that one's epilogue runs while
// the tensor cores work for the other. The two blocks of a cluster take tiles that lie above each other, and each
// fetches half of their weights for both.
#include "kernels/linear/linear_tiles.cuh"

namespace fastpatch {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize, kWarps = kWarpgroupSize / kWarpSize;
constexpr int kSide = 128, kCluster = 2, kStages = 6;
constexpr unsigned kBand = 8;  // clusters, one above the other

struct Stage {
  char x[kSide * kSlabRowBytes], weight[kSide * kSlabRowBytes];
};

struct Shared {
  Stage stages[kStages];
  char outgoing[2 * kWarps][16 * kSlabRowBytes];
  Ring<kStages> ring;
};

// The outputs, measured in the tiles of whole clusters.
struct Grid {
  unsigned down, across;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

struct Tile {
  int row;
  ColumnTile<kSide> columns;
};

// Tiles go down a band of rows and then across it. So those that run together cover a square, and share most in L2.
__device__ Tile tile_of(const LinearParams& p, Grid grid, unsigned round) {
  const unsigned index = (round * gridDim.x + blockIdx.x) / kCluster;
  const unsigned top = index / (kBand * grid.across) * kBand, in_band = index % (kBand * grid.across);
  const unsigned height = min(kBand, grid.down - top);
  return {first_row(p, (top + in_band % height) * kCluster + blockIdx.x % kCluster, kSide), {p, int(in_band / height)}};
}

__device__ void arrive_in_block(TransactionBarrier& barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(rank, &barrier)) : "memory");
}

// Like copy_box(), to the same place in each block of the cluster.
__device__ void broadcast_box(void* target, const CUtensorMap& map, TransactionBarrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%3, %4, %5, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(0), "h"(uint16_t((1 << kCluster) - 1))
      : "memory");
}

__device__ void feed(const LinearParams& p, const LinearMaps& maps, Grid grid, Shared& shared, unsigned rounds) {
  const int rank = blockIdx.x % kCluster;
  for (unsigned round = 0, use = 0; round < rounds; ++round) {
    const Tile tile = tile_of(p, grid, round);
    const auto half = tile.columns.half(p, rank);
    for (int feature = 0; feature < p.depth; feature += kSlabColumns, ++use) {
      TransactionBarrier& full = shared.ring.claim(use);
      Stage& stage = shared.stages[use % kStages];
      full.arrive_expecting(sizeof(stage.weight) + box_rows(p, kSide) * kSlabRowBytes);
      copy_box(stage.x, maps.x, full, feature, tile.row, 0, 0);
      broadcast_box(stage.weight + rank * sizeof(stage.weight) / 2, maps.weights[half.projection], full, feature,
                    half.column);
    }
  }
}

// A warp's 16 rows of one slab. `pair_at(i)` gives the lane's values 2i and 2i + 1, in the order of wgmma's sums.
// Those lie here and there in the rows, so they go through `outgoing` to whole lines.
template <class T, bool kMayHaveResidual, class PairAt>
__device__ __forceinline__ void write_slab(const LinearParams& p, const Projection& projection, int row, int column,
                                           char* outgoing, PairAt pair_at) {
  const int lane = threadIdx.x % kWarpSize;
  const auto pack_at = [&](int line, int pack) { return outgoing + line * kSlabRowBytes + (pack ^ line % 8) * 16; };
  row += lane / 8, column += lane % 8 * 8;
  const auto is_inside = [&](int i) { return row + 4 * i < p.rows && column < projection.columns; };
  const auto offset = [&](int i) { return int64_t(row + 4 * i) * projection.columns + column; };
  const bool has_residual = kMayHaveResidual && p.residual;
  Pack<T, 8> residuals[4];
#pragma unroll
  for (int i = 0; i < 4 * kMayHaveResidual; ++i)
    residuals[i] = load_if<8>(has_residual && is_inside(i), static_cast<T*>(p.residual) + offset(i));
#pragma unroll
  for (int pack = 0; pack < 8; pack += 2) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = bit_cast<uint32_t>(narrow<T>(pair_at(2 * pack + i)));
    store_matrices(pack_at(lane % 16, pack + lane / 16), words);
  }
  __syncwarp();
  Pack<T, 8> packs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) packs[i] = load<8>(reinterpret_cast<T*>(pack_at(4 * i + lane / 8, lane % 8)));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (has_residual) packs[i] = narrow<T>(widen(packs[i]) + widen(residuals[i]));
    if (is_inside(i)) store(static_cast<T*>(projection.out) + offset(i), packs[i]);
  }
}

// A tile's sums are two parts of 64 rows, and each of those is two slabs.
template <class T, LinearEpilogue kEpilogue, class Activated>
__device__ __forceinline__ void write_tile(const LinearParams& p, const Tile& tile, const float (&sums)[2][kSide / 2],
                                           const Pack<T, 2> (&bias)[2][8], char* outgoing, Activated activated) {
  const Projection& projection = p.projections[tile.columns.output];
  const int warp = threadIdx.x / kWarpSize % kWarps;
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const auto biased = [&](int slab, int i) {
      return Floats<2>{sums[part][32 * slab + 2 * i], sums[part][32 * slab + 2 * i + 1]} + widen(bias[slab][i / 2]);
    };
#pragma unroll
    for (int slab = 0; slab < (kEpilogue == LinearEpilogue::kGated ? 1 : 2); ++slab) {
      const int row = tile.row + 64 * part + 16 * warp, column = tile.columns.column + slab * kSlabColumns;
      write_slab<T, kEpilogue == LinearEpilogue::kPlain>(p, projection, row, column, outgoing, [&](int i) {
        const Floats<2> pair = activated(biased(slab, i));
        return kEpilogue == LinearEpilogue::kGated ? pair * biased(1, i) : pair;
      });
    }
  }
}

template <class T, LinearEpilogue kEpilogue>
__device__ void consume(const LinearParams& p, Grid grid, Shared& shared, unsigned rounds, int consumer) {
  const int lane = threadIdx.x % kWarpSize, steps = steps_of(p);
  char* outgoing = shared.outgoing[threadIdx.x / kWarpSize - kWarps];
  const auto release = [&](unsigned use) {
    if (lane < kCluster) arrive_in_block(shared.ring.empty[use % kStages], lane);
  };

  for (unsigned round = consumer; round < rounds; round += 2) {
    const Tile tile = tile_of(p, grid, round);
    Pack<T, 2> bias[2][8];
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      const auto half = tile.columns.half(p, slab);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bias[slab][i] = bias_at<T, 2>(p.projections[half.projection], half.column + 8 * i + lane % 4 * 2);
    }

    float sums[2][kSide / 2];
    unsigned use = round * steps;
    if (round) barrier_sync(1 + consumer, 2 * kWarpgroupSize);
    for (int step = 0; step < steps; ++step, ++use) {
      const Stage& stage = shared.stages[use % kStages];
      const SlabDescriptor x(stage.x, 16), weight(stage.weight, 16);
      shared.ring.await(use);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kSlabRowBytes; byte += 32) {
#pragma unroll
        for (int part = 0; part < 2; ++part)
          wgmma_shared<T, kSide>(sums[part], x.at(part * 64 * kSlabRowBytes + byte), weight.at(byte), step || byte);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(use - 1);
    }
    if (round + 1 < rounds) barrier_arrive(2 - consumer, 2 * kWarpgroupSize);
    wgmma_wait<0>();
    release(use - 1);
    pin(sums[0]), pin(sums[1]);

    const auto write = [&](auto activated) { write_tile<T, kEpilogue>(p, tile, sums, bias, outgoing, activated); };
    if constexpr (kEpilogue == LinearEpilogue::kPlain) {
      write([](const Floats<2>& pair) { return pair; });
    } else {
      with_activation<T>(p.activation, write);
    }
  }
}

#endif

template <class T, LinearEpilogue kEpilogue>
__global__ void __launch_bounds__(kThreads, 1)
    linear_persistent_kernel(const __grid_constant__ LinearParams p, const __grid_constant__ LinearMaps maps,
                             Grid grid) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  if (threadIdx.x == 0) {
    shared.ring.init(1, kWarps * kCluster);
    fence_shared_writes();
  }
  sync_cluster();
  await_earlier_kernels();

  const unsigned rounds = (grid.down * grid.across * kCluster - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);  // tells the compiler that it is uniform
  if (warpgroup == 0) {
    give_up_registers<40>();
    if (threadIdx.x == 0) feed(p, maps, grid, shared, rounds);
    __syncwarp();
    sync_cluster();  // the other block still arrives at this one's barriers
  } else {
    claim_registers<232>();
    consume<T, kEpilogue>(p, grid, shared, rounds, warpgroup - 1);
    sync_cluster();
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t linear_persistent(const LinearParams& p, cudaStream_t stream) {
  LinearMaps maps;
  if (!describe(maps, p, kSide, kSide)) return cudaErrorInvalidValue;
  const Grid grid = {unsigned(ceil_div(p.rows, kSide * kCluster)), unsigned(ColumnTile<kSide>::count(p))};
  const unsigned tiles = grid_of(int64_t(grid.down) * grid.across * kCluster);
  const unsigned blocks = std::min<unsigned>(tiles, multiprocessor_count() / kCluster * kCluster);
  return dispatch_half(p.dtype, [&](auto tag) {
    return dispatch_value<LinearEpilogue::kPlain, LinearEpilogue::kActivated, LinearEpilogue::kGated>(
        p.epilogue, [&](auto epilogue) {
          return launch_clusters_early(
              linear_persistent_kernel<typename decltype(tag)::type, decltype(epilogue)::value>, blocks, kCluster,
              kThreads, kSlabAlignment + sizeof(Shared), stream, p, maps, grid);
        });
  });
}

}  // namespace fastpatch
