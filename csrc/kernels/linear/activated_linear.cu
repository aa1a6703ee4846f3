// One warp feeds tiles through the copy engine. Two warpgroups take them in turn, so that one's activation runs while
// the tensor cores work for the other. The blocks of a cluster take tiles that lie above each other, and each fetches
// its share of their weights for all.
#include "common/activation.cuh"
#include "common/cluster.cuh"
#include "common/tensor_map.cuh"
#include "kernels/linear/activated_linear.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 3 * kWarpgroupSize, kWarps = kWarpgroupSize / kWarpSize;

template <int kSideOf, int kClusterOf>
struct Tiling {
  static constexpr int kSide = kSideOf, kCluster = kClusterOf, kStages = 768 / kSide;

  struct Stage {
    char x[kSide * kSlabRowBytes], weight[kSide * kSlabRowBytes];
  };
  struct Shared {
    Stage stages[kStages];
    char outgoing[2 * kWarps][16 * kSlabRowBytes];
    Ring<kStages> ring;
  };

  // Columns go fastest, so that x is read from memory once and the weights stay in L2.
  struct Tile {
    int row, column;

    __device__ Tile(const ActivatedLinearParams& p, unsigned round) {
      const unsigned index = (round * gridDim.x + blockIdx.x) / kCluster, across = (p.columns + kSide - 1) / kSide;
      row = (index / across * kCluster + blockIdx.x % kCluster) * kSide, column = index % across * kSide;
    }
  };
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

__device__ void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

__device__ void arrive_in_block(TransactionBarrier& barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(&barrier)),
      "r"(rank)
      : "memory");
}

// Like copy_box(), to the same place in each block of the cluster.
template <int kCluster>
__device__ void broadcast_box(void* target, const CUtensorMap& map, TransactionBarrier& done, int x, int y) {
  if constexpr (kCluster == 1) return copy_box(target, map, done, x, y, 0, 0);
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%3, %4, %5, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(0), "h"(uint16_t((1 << kCluster) - 1))
      : "memory");
}

template <class Shape>
__device__ void feed(const ActivatedLinearParams& p, const CUtensorMap& x, const CUtensorMap& weight,
                     typename Shape::Shared& shared, unsigned rounds) {
  const int share = blockIdx.x % Shape::kCluster * (Shape::kSide / Shape::kCluster);
  for (unsigned round = 0, use = 0; round < rounds; ++round) {
    const typename Shape::Tile tile(p, round);
    for (int feature = 0; feature < p.depth; feature += kSlabColumns, ++use) {
      TransactionBarrier& full = shared.ring.claim(use);
      auto& stage = shared.stages[use % Shape::kStages];
      full.arrive_expecting(sizeof(stage));
      copy_box(stage.x, x, full, feature, tile.row, 0, 0);
      broadcast_box<Shape::kCluster>(stage.weight + share * kSlabRowBytes, weight, full, feature, tile.column + share);
    }
  }
}

// A warp's 16 rows of one slab. A lane holds four bytes here and there, so they go through `outgoing` to whole lines.
template <class T, Activation kActivation>
__device__ void write_slab(const ActivatedLinearParams& p, const float* sums, const Pack<T, 2>* bias, int row,
                           int column, char* outgoing) {
  const int lane = threadIdx.x % kWarpSize;
  const auto pack_at = [&](int line, int pack) { return outgoing + line * kSlabRowBytes + (pack ^ line % 8) * 16; };
#pragma unroll
  for (int pack = 0; pack < 8; pack += 2) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Floats<2> pair = Floats<2>{sums[4 * pack + 2 * i], sums[4 * pack + 2 * i + 1]} + widen(bias[pack + i / 2]);
      words[i] = bit_cast<uint32_t>(narrow<T>(activate<kActivation, true>(pair).value));
    }
    store_matrices(pack_at(lane % 16, pack + lane / 16), words);
  }
  __syncwarp();
  Pack<T, 8> packs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) packs[i] = load<8>(reinterpret_cast<T*>(pack_at(4 * i + lane / 8, lane % 8)));
  __syncwarp();
  row += lane / 8, column += lane % 8 * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (row + 4 * i < p.rows && column < p.columns)
      store(static_cast<T*>(p.out) + int64_t(row + 4 * i) * p.columns + column, packs[i]);
  }
}

template <class T, class Shape, Activation kActivation>
__device__ void consume(const ActivatedLinearParams& p, typename Shape::Shared& shared, unsigned rounds, int consumer) {
  constexpr int kSide = Shape::kSide, kParts = kSide / 64;
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize % kWarps, 0), lane = threadIdx.x % kWarpSize;
  const int steps = (p.depth + kSlabColumns - 1) / kSlabColumns;
  const auto release = [&](unsigned use) {
    if constexpr (Shape::kCluster == 1) {
      if (lane == 0) shared.ring.release(use);
    } else if (lane < Shape::kCluster) {
      arrive_in_block(shared.ring.empty[use % Shape::kStages], lane);
    }
  };

  for (unsigned round = consumer; round < rounds; round += 2) {
    const typename Shape::Tile tile(p, round);
    Pack<T, 2> bias[kSide / 8];
#pragma unroll
    for (int i = 0; i < kSide / 8; ++i) {
      const int column = tile.column + 8 * i + lane % 4 * 2;
      bias[i] = load_if<2>(p.bias && column < p.columns, static_cast<const T*>(p.bias) + column);
    }

    float sums[kParts][kSide / 2];
    unsigned use = round * steps;
    if (round) barrier_sync(1 + consumer, 2 * kWarpgroupSize);
    for (int step = 0; step < steps; ++step, ++use) {
      const auto& stage = shared.stages[use % Shape::kStages];
      const SlabDescriptor x(stage.x, 16), weight(stage.weight, 16);
      shared.ring.await(use);
      wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kSlabRowBytes; byte += 32) {
#pragma unroll
        for (int part = 0; part < kParts; ++part)
          wgmma_shared<T, kSide>(sums[part], x.at(part * 64 * kSlabRowBytes + byte), weight.at(byte), step || byte);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step) release(use - 1);
    }
    if (round + 1 < rounds) barrier_arrive(2 - consumer, 2 * kWarpgroupSize);
    wgmma_wait<0>();
    release(use - 1);

#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      pin(sums[part]);
#pragma unroll
      for (int column = 0; column < kSide; column += kSlabColumns) {
        write_slab<T, kActivation>(p, sums[part] + column / 2, bias + column / 8, tile.row + 64 * part + 16 * warp,
                                   tile.column + column, shared.outgoing[consumer * kWarps + warp]);
      }
    }
  }
}

#endif

template <class T, class Shape, Activation kActivation>
__global__ void __launch_bounds__(kThreads, 1)
    activated_linear_kernel(const __grid_constant__ ActivatedLinearParams p, const __grid_constant__ CUtensorMap x,
                            const __grid_constant__ CUtensorMap weight, unsigned tiles) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  if (threadIdx.x == 0) {
    shared.ring.init(1, kWarps * Shape::kCluster);
    fence_barrier_init();
  }
  Shape::kCluster > 1 ? sync_cluster() : __syncthreads();
  await_earlier_kernels();

  const unsigned rounds = (tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);  // tells the compiler that it is uniform
  if (warpgroup == 0) {
    give_up_registers<40>();
    if (threadIdx.x == 0) feed<Shape>(p, x, weight, shared, rounds);
    __syncwarp();
    if (Shape::kCluster > 1) sync_cluster();  // the other blocks still arrive at this one's barriers
  } else {
    claim_registers<232>();
    consume<T, Shape, kActivation>(p, shared, rounds, warpgroup - 1);
    if (Shape::kCluster > 1) sync_cluster();
  }
#else
  __trap();
#endif
}

template <class T, class Shape, Activation kActivation>
cudaError_t launch(const ActivatedLinearParams& p, cudaStream_t stream) {
  constexpr int kSide = Shape::kSide, kCluster = Shape::kCluster;
  CUtensorMap x, weight;
  if (!describe(x, {p.x, 0, 0, p.depth}, 1, 1, p.rows, p.depth, kSide) ||
      !describe(weight, {p.weight, 0, 0, p.depth}, 1, 1, p.columns, p.depth, kSide / kCluster)) {
    return cudaErrorInvalidValue;
  }
  const unsigned tiles = grid_of(ceil_div(p.rows, kSide * kCluster) * kCluster * ceil_div(p.columns, kSide));
  const unsigned blocks = std::min<unsigned>(tiles, multiprocessor_count() / kCluster * kCluster);
  return launch_clusters_early(activated_linear_kernel<T, Shape, kActivation>, blocks, kCluster, kThreads,
                               kSlabAlignment + sizeof(typename Shape::Shared), stream, p, x, weight, tiles);
}

}  // namespace

cudaError_t activated_linear(const ActivatedLinearParams& p, cudaStream_t stream) {
  using A = Activation;
  require_context();
  return dispatch_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return dispatch_value<A::kSilu, A::kGelu, A::kGeluTanh, A::kRelu>(p.activation, [&](auto activation) {
      constexpr A kActivation = decltype(activation)::value;
      // Small tiles while large ones would leave half the multiprocessors idle.
      if (2 * ceil_div(p.rows, 128) * ceil_div(p.columns, 128) <= multiprocessor_count()) {
        return launch<T, Tiling<64, 1>, kActivation>(p, stream);
      }
      return launch<T, Tiling<128, 2>, kActivation>(p, stream);
    });
  });
}

}  // namespace fastpatch
