// A block for each tile, and for each share of the depth. One warp feeds it through the copy engine. The blocks of a
// cluster then leave their sums in shared memory, and each adds up some of the tile's rows, always in the same order.
//
// With few stages, two blocks fit on a multiprocessor, so the next launch can start and ask L2 for its weights while
// this one runs. But a launch that starts early may get both places of one multiprocessor while others stay idle. To
// rule that out, a block asks for more than half of the shared memory.
#include "kernels/linear/linear_block.cuh"

namespace fastpatch {
namespace {

constexpr size_t kOverHalfOfShared = 115 * 1024;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// L2 is coherent, so this is safe even while an earlier kernel still writes the weights.
template <class Shape>
__device__ void prefetch_weights(const LinearParams& p, const LinearMaps& maps, const typename Shape::Work& work) {
  const int lane = threadIdx.x % kWarpSize, step = lane / 2;
  if (work.row == 0 && step < min(work.steps, Shape::kPrefetchedSteps)) {
    const auto half = work.columns.half(p, lane % 2);
    prefetch_box(maps.weights[half.projection], (work.first_step + step) * kSlabColumns, half.column);
  }
}

// Like copy_box(). Weights that no other block reads are the first to leave L2.
__device__ void copy_weights(void* target, const CUtensorMap& map, TransactionBarrier& done, int x, int y,
                             bool is_read_once) {
  if (!is_read_once) return copy_box(target, map, done, x, y, 0, 0);
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%3, %4, %5, %5}], [%2], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(0), "l"(policy)
      : "memory");
}

template <class Shape>
__device__ void feed(const LinearParams& p, const LinearMaps& maps, const typename Shape::Work& work,
                     typename Shape::Shared& shared, bool is_streamed) {
  const auto low = work.columns.half(p, 0), high = work.columns.half(p, 1);
  const bool is_read_once = is_streamed && p.rows <= Shape::kRows;
  for (int step = 0; step < work.steps; ++step) {
    const int feature = (work.first_step + step) * kSlabColumns;
    TransactionBarrier& full = shared.ring.claim(step);
    auto& stage = shared.stages[step % Shape::kStages];
    full.arrive_expecting(sizeof(stage.weight) + box_rows(p, Shape::kRows) * kSlabRowBytes);
    copy_weights(stage.weight, maps.weights[low.projection], full, feature, low.column, is_read_once);
    copy_weights(stage.weight + sizeof(stage.weight) / 2, maps.weights[high.projection], full, feature, high.column,
                 is_read_once);
    copy_box(stage.x, maps.x, full, feature, work.row, 0, 0);
  }
}

// One thread's part of the epilogue: eight columns, in some of the rows that fall to its block.
template <class T, class Shape>
struct Writer {
  const typename Shape::Work& work;
  typename Shape::Shared& shared;
  const Projection& projection;
  int row, row_step, end_row, column;  // within the tile

  __device__ Writer(const LinearParams& p, const typename Shape::Work& work, typename Shape::Shared& shared)
      : work(work), shared(shared), projection(p.projections[work.columns.output]) {
    const int across = p.epilogue == LinearEpilogue::kGated ? Shape::kColumns / 16 : Shape::kColumns / 8;
    row = threadIdx.x / across * work.splits + work.rank, row_step = Shape::kConsumers / across * work.splits;
    column = threadIdx.x % across * 8;
    const bool has_work =
        threadIdx.x < Shape::kConsumers / across * across && work.columns.column + column < projection.columns;
    end_row = has_work ? min(Shape::kRows, p.rows - work.row) : 0;
  }

  __device__ int64_t offset(int row) const {
    return int64_t(work.row + row) * projection.columns + work.columns.column + column;
  }

  __device__ Floats<8> total(int row, int half, const Pack<T, 8>& bias) const {
    const float* own = &shared.sums[row][half * Shape::kColumns / 2 + column];
    if (work.splits == 1) return load<8>(own) + widen(bias);
    Floats<8> sum = widen(bias);
#pragma unroll 2
    for (int rank = 0; rank < work.splits; ++rank)
      sum = sum + bit_cast<Floats<8>>(Pack<Floats<4>, 2>{load_from_block(rank, own), load_from_block(rank, own + 4)});
    return sum;
  }

  __device__ void write(int row, const Floats<8>& values) const {
    store(static_cast<T*>(projection.out) + offset(row), narrow<T>(values));
  }
};

// Makes the sums of all the cluster's blocks visible to all its threads.
__device__ void share_sums(int splits) { splits > 1 ? sync_cluster() : __syncthreads(); }

template <class T, class Shape>
__device__ void consume(const LinearParams& p, const typename Shape::Work& work, typename Shape::Shared& shared) {
  constexpr int kMostRows = ceil_div(Shape::kRows, Shape::kConsumers / (Shape::kColumns / 8));  // of one thread
  const Writer<T, Shape> writer(p, work, shared);
  const int column = work.columns.column + writer.column;
  const bool is_gated = p.epilogue == LinearEpilogue::kGated;
  const Pack<T, 8> bias = bias_at<T, 8>(writer.projection, column);
  const Pack<T, 8> up_bias = is_gated ? bias_at<T, 8>(p.projections[1], column) : Pack<T, 8>{};
  multiply<Shape>(work.steps, shared);

  Pack<T, 8> residuals[kMostRows];
#pragma unroll
  for (int i = 0; i < kMostRows; ++i) {
    const int row = writer.row + i * writer.row_step;
    residuals[i] = load_if<8>(p.residual && row < writer.end_row, static_cast<T*>(p.residual) + writer.offset(row));
  }
  share_sums(work.splits);
  if (p.epilogue == LinearEpilogue::kPlain) {
#pragma unroll
    for (int i = 0; i < kMostRows; ++i) {
      const int row = writer.row + i * writer.row_step;
      if (row < writer.end_row) writer.write(row, writer.total(row, 0, bias) + widen(residuals[i]));
    }
    return;
  }
  with_activation<T>(p.activation, [&](auto activated) {
#pragma unroll 1
    for (int row = writer.row; row < writer.end_row; row += writer.row_step) {
      const Floats<8> values = activated(writer.total(row, 0, bias));
      writer.write(row, is_gated ? values * writer.total(row, 1, up_bias) : values);
    }
  });
}

#endif

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kResidentBlocks)
    linear_split_kernel(const __grid_constant__ LinearParams p, const __grid_constant__ LinearMaps maps, int splits,
                        int row_tiles, bool is_streamed) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  const typename Shape::Work work(p, splits, row_tiles);
  const bool is_feeder = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0) == Shape::kConsumers / kWarpSize;
  if (threadIdx.x == 0) {
    shared.ring.init(1, Shape::kConsumers / kWarpSize);
    fence_shared_writes();
    prefetch_map(maps.x);
  }
  if (is_feeder && !is_streamed) prefetch_weights<Shape>(p, maps, work);
  __syncthreads();
  await_earlier_kernels();

  if (is_feeder) {
    if (threadIdx.x == Shape::kConsumers) feed<Shape>(p, maps, work, shared, is_streamed);
    __syncwarp();
    share_sums(splits);
  } else {
    consume<T, Shape>(p, work, shared);
  }
  // The other blocks may still be reading this one's sums. This barrier need not wait for the results to be stored.
  if (splits > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#else
  __trap();
#endif
}

// Launches the kernel of the one among `Shapes` that has this tile.
template <class... Shapes>
cudaError_t launch(const LinearParams& p, SplitTile tile, int splits, cudaStream_t stream) {
  LinearMaps maps;
  if (splits > steps_of(p) || !describe(maps, p, tile.rows, tile.columns)) return cudaErrorInvalidValue;
  const int row_tiles = ceil_div(p.rows, tile.rows);
  cudaError_t status = cudaErrorInvalidValue;
  const auto launch_if_chosen = [&](auto shape) {
    using Shape = decltype(shape);
    if (tile.rows != Shape::kRows || tile.columns != Shape::kColumns || tile.stages != Shape::kStages) return;
    const unsigned blocks = grid_of(int64_t(splits) * row_tiles * ColumnTile<Shape::kColumns>::count(p));
    const size_t bytes =
        std::max(kSlabAlignment + sizeof(typename Shape::Shared), tile.is_alone ? kOverHalfOfShared : 0);
    status = launch_clusters_early(linear_split_kernel<typename Shape::Element, Shape>, blocks, splits, Shape::kThreads,
                                   bytes, stream, p, maps, splits, row_tiles, tile.is_streamed);
  };
  (launch_if_chosen(Shapes{}), ...);
  return status;
}

}  // namespace

cudaError_t linear_split(const LinearParams& p, SplitTile tile, int splits, cudaStream_t stream) {
  if (p.dtype == DType::kFloat32) {
    return launch<Tiling<float, 64, 64, 5>, Tiling<float, 64, 128, 3>>(p, tile, splits, stream);
  }
  return dispatch_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return launch<Tiling<T, 64, 64, 6>, Tiling<T, 64, 128, 4>, Tiling<T, 128, 64, 4>, Tiling<T, 128, 64, 8>,
                  Tiling<T, 128, 128, 6>, Tiling<T, 128, 192, 5>>(p, tile, splits, stream);
  });
}

}  // namespace fastpatch
