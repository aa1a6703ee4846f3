#include "common/group.cuh"
#include "kernels/sparse/block_mean_pool.h"

namespace fastpatch {
namespace {

constexpr int kBlockSize = 256;
constexpr int kLoadsInFlight = 8;
constexpr int kThreadsToFill = 64 * 1024;

// A group takes one pack of columns of one block of tokens, and its members take turns down the tokens.
struct PoolWalk {
  Group<Barrier::kNamed> group;
  int64_t blocks, packs_per_head, columns;
  bool heads_outermost;  // groups are numbered in the order of memory

  struct Place {
    bool active;
    int count;  // of tokens in the block, real or not; 0 for an idle thread
    int64_t first_token, token_index, pooled_index, mean_index;
  };

  __device__ Place place(const PoolParams& p, int pack_size) const {
    const int64_t column =
        (int64_t(blockIdx.x) * group.tiles_per_block() + group.tile()) * group.stride + group.column();
    const int64_t feature = column % packs_per_head * pack_size, rest = column / packs_per_head;
    const int64_t middle = heads_outermost ? blocks : p.heads, outer = heads_outermost ? p.heads : blocks;
    const int64_t fast = rest % middle, slow = rest / middle % outer, row = rest / middle / outer;
    const int64_t head = heads_outermost ? slow : fast, block = heads_outermost ? fast : slow;
    const int64_t start = block * p.block_size;
    const bool active = column < columns;
    return {active,
            active ? int(min(p.block_size, p.length - start)) : 0,
            row * p.length + start,
            row * p.batch_stride + start * p.token_stride + head * p.head_stride + feature,
            ((row * p.heads + head) * blocks + block) * p.head_size + feature,
            (row * p.heads + head) * p.head_size + feature};
  }

  __device__ int count_real(const PoolParams& p, const Place& place) const {
    __shared__ int scratch[kBlockSize];
    if (!p.mask) return place.count;
    int real = 0;
    for (int i = group.rank(); i < place.count; i += group.size) real += p.mask[place.first_token + i] != 0;
    return group.all_reduce(real, Sum{}, scratch);
  }
};

template <class T, int N>
__global__ void __launch_bounds__(kBlockSize) block_mean_pool_kernel(PoolParams p, PoolWalk walk) {
  __shared__ Floats<N> scratch[kBlockSize];
  const auto place = walk.place(p, N);
  await_earlier_kernels();
  const T* tokens = static_cast<const T*>(p.tokens.data) + place.token_index;

  Floats<N> sum = {};
  for (int first = walk.group.rank(); first < place.count; first += kLoadsInFlight * walk.group.size) {
    Pack<T, N> packs[kLoadsInFlight] = {};
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int i = first + k * walk.group.size;
      // Padding is never read: it may hold NaN.
      if (i < place.count && (!p.mask || p.mask[place.first_token + i]))
        packs[k] = load<N>(tokens + i * p.token_stride);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) sum = sum + widen(packs[k]);
  }
  sum = walk.group.all_reduce(sum, Sum{}, scratch);
  const int real = walk.count_real(p, place);
  if (!place.active || walk.group.rank() != 0) return;

  const Floats<N> mean = p.mean ? load_floats<N>(p.mean, place.mean_index) : Floats<N>{};
  const float share = 1.f / real;
#pragma unroll
  for (int j = 0; j < N; ++j) sum[j] = real ? sum[j] * share - mean[j] : 0.f;
  store(static_cast<T*>(p.pooled.data) + place.pooled_index, narrow<T>(sum));
}

template <class T, int N>
__global__ void __launch_bounds__(kBlockSize) block_mean_pool_backward_kernel(PoolParams p, PoolWalk walk) {
  const auto place = walk.place(p, N);
  await_earlier_kernels();
  const int real = walk.count_real(p, place);
  if (!place.active) return;

  const Floats<N> incoming = widen(load<N>(static_cast<const T*>(p.pooled.data) + place.pooled_index));
  const Pack<T, N> gradient = narrow<T>(incoming * (1.f / max(real, 1)));
  T* tokens = static_cast<T*>(p.tokens.data) + place.token_index;
  for (int i = walk.group.rank(); i < place.count; i += walk.group.size) {
    store(tokens + i * p.token_stride, !p.mask || p.mask[place.first_token + i] ? gradient : Pack<T, N>{});
  }
}

template <class T, int N>
cudaError_t launch(const PoolParams& p, bool backward, cudaStream_t stream) {
  PoolWalk walk;
  walk.blocks = ceil_div(p.length, p.block_size);
  walk.packs_per_head = p.head_size / N;
  walk.columns = p.batch * p.heads * walk.blocks * walk.packs_per_head;
  walk.heads_outermost = p.head_stride > p.token_stride;
  // 16 packs are 256 contiguous bytes. Long walks are fastest, so a block of tokens is shared only to fill the GPU.
  walk.group.stride = 16;
  const int64_t sharers = std::min(ceil_div(kThreadsToFill, walk.columns), ceil_div(p.block_size, kLoadsInFlight));
  walk.group.size = power_of_two_for(sharers, kBlockSize / walk.group.stride);
  const auto kernel = backward ? block_mean_pool_backward_kernel<T, N> : block_mean_pool_kernel<T, N>;
  return launch_early(kernel, grid_of(ceil_div(walk.columns, kBlockSize / walk.group.size)), kBlockSize, stream, p,
                      walk);
}

cudaError_t dispatch(const PoolParams& p, bool backward, cudaStream_t stream) {
  const bool vectorizable = is_vectorizable(p.tokens, p.batch_stride, p.token_stride, p.head_stride, p.head_size) &&
                            is_vectorizable(p.pooled) && is_vectorizable(p.mean);
  return dispatch_float(p.tokens.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return vectorizable ? launch<T, kPackSize<T>>(p, backward, stream) : launch<T, 1>(p, backward, stream);
  });
}

}  // namespace

cudaError_t block_mean_pool(const PoolParams& params, cudaStream_t stream) { return dispatch(params, false, stream); }

cudaError_t block_mean_pool_backward(const PoolParams& params, cudaStream_t stream) {
  return dispatch(params, true, stream);
}

}  // namespace fastpatch
