// A block takes 16 heads of one row, and every so-manyth tile of its keys. It reads a tile once, as keys and as values,
// and passes over one that the mask hides. A second kernel then adds up the blocks' results, in a fixed order.
#include <cmath>

#include "common/fast_math.cuh"
#include "common/group.cuh"
#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/attention/latent_attention.h"

namespace fastpatch {
namespace {

constexpr int kHeads = 16, kKeys = 64, kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kLargestLatent = 512, kMostSplits = 128;
constexpr int kSlabs = kLargestLatent / 16 / kWarps;  // of 16 columns of the result, for each warp
constexpr int kLanesOfARow = 4;                       // of a product
constexpr int kPadding = 8;                           // of a row in shared memory, against bank conflicts

// Starts to copy `count` rows from `first` on to shared memory, and zeros for those that do not exist.
template <class T, class Exists>
__device__ void stage(const LatentAttentionParams& p, T* target, const LatentRows& rows, int batch, int first,
                      int count, Exists exists) {
  const int size = p.latent_size + p.rotary_size;
  for (int row = threadIdx.x / kWarpSize; row < count; row += kWarps) {
    const bool is_real = exists(row);
    const auto start_in = [&](const HeadArray& x) {
      return static_cast<const T*>(x.data) + batch * x.batch_stride + (is_real ? first + row : 0) * x.token_stride;
    };
    const T *latent = start_in(rows.latent), *rotary = start_in(rows.rotary);
    for (int column = threadIdx.x % kWarpSize * 8; column < size; column += kWarpSize * 8) {
      const T* source = column < p.latent_size ? latent + column : rotary + (column - p.latent_size);
      copy_async(target + row * (size + kPadding) + column, source, is_real);
    }
  }
}

// One warp's columns of the result. Each lane has parts of two heads, which lie eight apart.
template <class T>
struct WeightedSums {
  float sums[kSlabs][2][4] = {}, maxima[2] = {-INFINITY, -INFINITY}, totals[2] = {};

  // Every warp takes the whole tile's softmax, and leaves the weights as the first operands of its products.
  __device__ void weigh(const float (&scores)[kHeads][kKeys + kPadding], uint32_t (&weights)[kKeys / 16][4]) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Floats<2> pairs[kKeys / 8];
      float maximum = maxima[side];
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        pairs[i] = load<2>(&scores[lane / 4 + 8 * side][8 * i + lane % 4 * 2]);
        maximum = fmaxf(maximum, fmaxf(pairs[i][0], pairs[i][1]));
      }
      maximum = Group<>{kLanesOfARow}.reduce_in_warp(maximum, Max{});
      const float decay = exp2f(maxima[side] - maximum);
      maxima[side] = maximum, totals[side] *= decay;
#pragma unroll
      for (int i = 0; i < kKeys / 8; ++i) {
        const float low = exp2f(pairs[i][0] - maximum), high = exp2f(pairs[i][1] - maximum);
        totals[side] += low + high;
        weights[i / 2][i % 2 * 2 + side] = narrow_pair<T>(low, high);
      }
#pragma unroll
      for (int i = 0; i < 4 * kSlabs; ++i) sums[i / 4][i / 2 % 2][2 * side + i % 2] *= decay;
    }
  }

  __device__ void add(const uint32_t (&weights)[kKeys / 16][4], const T* keys, int pitch, int latent_size) {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      if (column_of(slab) >= latent_size) break;
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        uint32_t values[4];
        load_matrices<true>(values, keys + (16 * step + lane % 16) * pitch + column_of(slab) + lane / 16 * 8);
        mma<T>(sums[slab][0], weights[step], values), mma<T>(sums[slab][1], weights[step], values + 2);
      }
    }
  }

  // A block that has seen no key writes only its log sums, as minus infinity.
  __device__ void write(const LatentAttentionParams& p, int batch, int first_head, int split) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float total = Group<>{kLanesOfARow}.reduce_in_warp(totals[side], Sum{});
      const int head = first_head + lane / 4 + 8 * side;
      if (head >= p.heads) continue;
      const int64_t place = (int64_t(batch) * p.heads + head) * p.splits + split;
      if (threadIdx.x < kWarpSize && lane % 4 == 0) p.log_sums[place] = maxima[side] + log2f(total);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        const int column = column_of(i / 2) + i % 2 * 8 + lane % 4 * 2;
        const Floats<2> pair = {sums[i / 2][i % 2][2 * side], sums[i / 2][i % 2][2 * side + 1]};
        if (total != 0.f && column < p.latent_size)
          store(p.partials + place * p.latent_size + column, pair * (1.f / total));
      }
    }
  }

  static __device__ int column_of(int slab) { return 16 * (slab * kWarps + threadIdx.x / kWarpSize); }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) latent_attention_kernel(const LatentAttentionParams p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  __shared__ __align__(8) float scores[kHeads][kKeys + kPadding];
  __shared__ bool is_shown[kKeys];
  const int size = p.latent_size + p.rotary_size, pitch = size + kPadding, groups = ceil_div(p.heads, kHeads);
  T *queries = reinterpret_cast<T*>(memory), *keys = queries + kHeads * pitch;
  const int first_head = blockIdx.x % groups * kHeads, split = blockIdx.x / groups % p.splits;
  const int batch = blockIdx.x / groups / p.splits, lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  await_earlier_kernels();

  stage(p, queries, p.queries, batch, first_head, kHeads, [&](int row) { return first_head + row < p.heads; });
  WeightedSums<T> result;
  for (int first = split * kKeys; first < p.key_count; first += p.splits * kKeys) {
    const int key = first + threadIdx.x;
    const bool shows =
        threadIdx.x < kKeys && key < p.key_count && (!p.key_mask || p.key_mask[batch * p.mask_stride + key]);
    if (!__syncthreads_or(shows)) continue;  // After this, no warp still reads the last tile.
    if (threadIdx.x < kKeys) is_shown[threadIdx.x] = shows;
    __syncthreads();
    stage(p, keys, p.keys, batch, first, kKeys, [&](int row) { return is_shown[row]; });
    wait_for_copies();
    __syncthreads();

    float products[4] = {};  // Each warp has eight keys.
#pragma unroll 4
    for (int column = 0; column < size; column += 16) {
      uint32_t q[4], k[4];
      load_matrices<false>(q, queries + lane % 16 * pitch + column + lane / 16 * 8);
      load_matrices<false>(k, keys + (8 * warp + lane % 8) * pitch + column + lane / 8 % 2 * 8);
      mma<T>(products, q, k);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = 8 * warp + lane % 4 * 2 + i % 2;
      scores[lane / 4 + i / 2 * 8][own] = is_shown[own] ? products[i] * p.scale * kLog2E : -INFINITY;
    }
    __syncthreads();

    uint32_t weights[kKeys / 16][4];
    result.weigh(scores, weights);
    result.add(weights, keys, pitch, p.latent_size);
  }
  wait_for_copies();
  result.write(p, batch, first_head, split);
#else
  __trap();
#endif
}

// A block takes one head of one row. Each thread adds four columns over a share of the splits.
constexpr int kShares = 4, kPacks = kLargestLatent / 4;

template <class T>
__global__ void __launch_bounds__(kShares* kPacks) latent_combine_kernel(const LatentAttentionParams p) {
  __shared__ float log_sums[kMostSplits];
  __shared__ Floats<4> shares[kShares][kPacks];
  __shared__ float totals[kShares];
  const int share = threadIdx.x / kPacks, pack = threadIdx.x % kPacks;
  const int64_t first = int64_t(blockIdx.x) * p.splits;
  const bool has_columns = 4 * pack < p.latent_size;
  await_earlier_kernels();

  if (threadIdx.x < kMostSplits)
    log_sums[threadIdx.x] = threadIdx.x < p.splits ? p.log_sums[first + threadIdx.x] : -INFINITY;
  __syncthreads();
  float maximum = -INFINITY, total = 0.f;
  for (int split = threadIdx.x % kWarpSize; split < kMostSplits; split += kWarpSize)
    maximum = fmaxf(maximum, log_sums[split]);
  maximum = Group<>{kWarpSize}.reduce_in_warp(maximum, Max{});

  constexpr int kAtOnce = 8;  // loads that wait together
  Floats<4> sum = {};
  for (int start = share; start < p.splits; start += kShares * kAtOnce) {
    Floats<4> parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int split = start + i * kShares;
      parts[i] = load_if<4>(has_columns && log_sums[split] != -INFINITY,
                            p.partials + (first + split) * p.latent_size + 4 * pack);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float log_sum = log_sums[start + i * kShares],
                  weight = log_sum == -INFINITY ? 0.f : exp2f(log_sum - maximum);
      sum = sum + parts[i] * weight, total += weight;
    }
  }
  shares[share][pack] = sum;
  if (pack == 0) totals[share] = total;
  __syncthreads();
  if (share || !has_columns) return;
  for (int other = 1; other < kShares; ++other) sum = sum + shares[other][pack], total += totals[other];
  store(static_cast<T*>(p.out) + int64_t(blockIdx.x) * p.latent_size + 4 * pack,
        narrow<T>(sum * (total == 0.f ? 0.f : 1.f / total)));
}

}  // namespace

cudaError_t latent_attention(const LatentAttentionParams& p, cudaStream_t stream) {
  if (p.splits > kMostSplits || p.latent_size > kLargestLatent) return cudaErrorInvalidValue;
  return dispatch_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const size_t bytes = (kHeads + kKeys) * (p.latent_size + p.rotary_size + kPadding) * sizeof(T);
    const unsigned blocks = grid_of(int64_t(p.batch) * p.splits * ceil_div(p.heads, kHeads));
    allow_all_shared(latent_attention_kernel<T>);
    if (const cudaError_t status =
            launch_early_with_shared(latent_attention_kernel<T>, blocks, kThreads, bytes, stream, p))
      return status;
    return launch_early(latent_combine_kernel<T>, grid_of(int64_t(p.batch) * p.heads), kShares * kPacks, stream, p);
  });
}

}  // namespace fastpatch
