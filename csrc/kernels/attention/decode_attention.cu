#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/attention/decode_attention.h"

namespace fastpatch {
namespace {

constexpr int kHeads = 8;                    // that share a block and its keys: the upper rows of one mma
constexpr int kKeys = 16;                    // that a warp takes at a time
[[maybe_unused]] constexpr int kSlice = 64;  // dimensions of a value that a warp loads at once
template <int kSize>
constexpr int kMaxWarps = kSize == 256 ? 8 : 16;
constexpr int kMaxSplits = 32;
constexpr int kMaxHeadSize = 256;

using Words = Pack<uint32_t, 4>;

// What to subtract from scores, given their maximum. With no key in sight, all weights come out as zero.
__device__ float shift_for(float maximum) { return maximum == -INFINITY ? 0.f : maximum; }

// Adds the product of an mma's upper eight rows to `sums`.
template <class T>
__device__ void add_product(Floats<2>& sums, uint32_t a0, uint32_t a1, uint32_t b0, uint32_t b1) {
  float c[4] = {sums[0], sums[1], 0.f, 0.f};
  const uint32_t a[4] = {a0, 0, a1, 0}, b[2] = {b0, b1};
  mma<T>(c, a, b);
  sums = {c[0], c[1]};
}

// Lane 4g + t works for head g. Operands go from global memory straight into fragments, 16 bytes at a time, which
// permutes the dimensions: alike in q and k, and in v so that the lane ends up with 16t to 16t + 15 of each slice.
template <class T, int kSize>
__global__ void __launch_bounds__(kMaxWarps<kSize>* kWarpSize) decode_attention_kernel(DecodeAttentionParams p) {
#if __CUDA_ARCH__ >= 800
  __shared__ float maxima[kMaxWarps<kSize>][kHeads], totals[kMaxWarps<kSize>][kHeads],
      shares[kMaxWarps<kSize>][kHeads][kSlice + 1];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int g = lane / 4, t = lane % 4;
  const int group = p.heads / p.kv_heads, tiles = (group + kHeads - 1) / kHeads;
  const int split = blockIdx.x % p.splits, tile = blockIdx.x / p.splits % tiles;
  const int kv_head = blockIdx.x / p.splits / tiles % p.kv_heads, batch = blockIdx.x / p.splits / tiles / p.kv_heads;
  const int first_head = kv_head * group + tile * kHeads, heads = min(group - tile * kHeads, kHeads);

  const auto head_of = [&](const HeadArray& x, int head) {
    return static_cast<const T*>(x.data) + batch * x.batch_stride + head * x.head_stride;
  };
  const auto fetch = [&](bool exists, const T* row, int dimension) {
    return bit_cast<Words>(load_if<8>(exists && dimension < p.head_size, row + dimension));
  };
  const auto own_key = [&](int j) { return j / 2 * 8 + 2 * t + j % 2; };  // of the four that a lane weighs
  const auto is_visible = [&](int first) {
    return lane < kKeys && first + lane < p.keys && p.key_mask[batch * p.mask_stride + first + lane];
  };
  const T *k = head_of(p.k, kv_head), *v = head_of(p.v, kv_head), *bias = head_of(p.bias, first_head + g);
  // Splits take turns along the row, or its list, so that they stay even however much of it is filled.
  const int stride = p.splits * warps * kKeys;
  int place = (split * warps + warp) * kKeys;
  // Only a hint, so the mask need not be final yet. L2 follows what earlier kernels still write.
  if (const int key = place + lane / 2 * stride; lane < 4 && !p.lists.data && key + kKeys <= p.keys) {
    const int64_t token_stride = lane % 2 ? p.v.token_stride : p.k.token_stride;
    if (token_stride == p.head_size && __ldcg(p.key_mask + batch * p.mask_stride + key)) {
      prefetch((lane % 2 ? v : k) + key * token_stride, kKeys * p.head_size * sizeof(T));
    }
  }
  await_earlier_kernels();

  const int* list = p.lists.data ? p.lists[int64_t(batch) * p.kv_heads + kv_head] : nullptr;
  const int end = list ? list[0] * kListKeys : p.keys;
  const auto key_at = [&](int place) {
    if (!list) return place;
    return place < end ? list[BlockLists::kHeader + place / kListKeys] * kListKeys + place % kListKeys : p.keys;
  };

  Words query[kSize / 32];
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) query[i] = fetch(g < heads, head_of(p.q, first_head + g), 32 * i + 8 * t);

  float maximum = -INFINITY, total = 0.f;
  Floats<2> sums[kSize / kSlice][8] = {};
  int upcoming[2] = {key_at(place), key_at(place + stride)};
  for (bool sees = is_visible(upcoming[0]); place < end; place += stride) {
    const uint32_t visible = __ballot_sync(~0u, sees);
    const int first = upcoming[0];
    sees = is_visible(upcoming[0] = upcoming[1]), upcoming[1] = key_at(place + 2 * stride);
    if (!visible) continue;

    Words keys[2][kSize / 32], values[4][kSize / kSlice];
    T biases[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 8 * half + g;
#pragma unroll
      for (int i = 0; i < kSize / 32; ++i) {
        keys[half][i] = fetch(visible >> key & 1, k + (first + key) * p.k.token_stride, 32 * i + 8 * t);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = own_key(j);
#pragma unroll
      for (int i = 0; i < kSize / kSlice; ++i) {
        values[j][i] = fetch(visible >> key & 1, v + (first + key) * p.v.token_stride, kSlice * i + 8 * g);
      }
      if (p.bias.data && g < heads && visible >> key & 1) biases[j] = bias[first + key];
    }

    float scores[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[j] = visible >> own_key(j) & 1 ? float(biases[j]) : -INFINITY;
    const float earlier = maximum;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Floats<2> products = {};
#pragma unroll
      for (int i = 0; i < kSize / 32; ++i) {
        add_product<T>(products, query[i][0], query[i][1], keys[half][i][0], keys[half][i][1]);
        add_product<T>(products, query[i][2], query[i][3], keys[half][i][2], keys[half][i][3]);
      }
      scores[2 * half] += products[0] * p.scale, scores[2 * half + 1] += products[1] * p.scale;
      maximum = fmaxf(maximum, fmaxf(scores[2 * half], scores[2 * half + 1]));
    }
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 1));
    maximum = fmaxf(maximum, __shfl_xor_sync(~0u, maximum, 2));
    const float shift = shift_for(maximum), fading = __expf(earlier - shift);
    total *= fading;
#pragma unroll
    for (int j = 0; j < 4; ++j) total += scores[j] = __expf(scores[j] - shift);

    const uint32_t weights[2] = {narrow_pair<T>(scores[0], scores[1]), narrow_pair<T>(scores[2], scores[3])};
#pragma unroll
    for (int i = 0; i < kSize / kSlice; ++i) {
#pragma unroll
      for (int d = 0; d < 8; ++d) {
        const auto of_two_keys = [&](int j) {
          return __byte_perm(values[j][i][d / 2], values[j + 1][i][d / 2], d % 2 ? 0x7632 : 0x5410);
        };
        sums[i][d] = sums[i][d] * fading;
        add_product<T>(sums[i][d], weights[0], weights[1], of_two_keys(0), of_two_keys(2));
      }
    }
  }

  total += __shfl_xor_sync(~0u, total, 1);
  total += __shfl_xor_sync(~0u, total, 2);
  if (t == 0) maxima[warp][g] = maximum, totals[warp][g] = total;
  __syncthreads();
  float block_maximum = -INFINITY, block_total = 0.f;
  for (int w = 0; w < warps; ++w) block_maximum = fmaxf(block_maximum, maxima[w][g]);
  const float shift = shift_for(block_maximum);
  for (int w = 0; w < warps; ++w) block_total += totals[w][g] * __expf(maxima[w][g] - shift);
  const float share = block_total == 0.f ? 0.f : __expf(maximum - shift) / block_total;

  const int64_t first_row = int64_t(batch) * p.heads + first_head;
  const auto partial_of = [&](int head) {
    return p.partial + ((first_row + head) * p.splits + split) * (p.head_size + 1);
  };
  if (p.splits > 1 && warp == 0 && t == 0 && g < heads) partial_of(g)[p.head_size] = shift + __logf(block_total);
#pragma unroll
  for (int i = 0; i < kSize / kSlice; ++i) {
    if (i > 0) __syncthreads();
#pragma unroll
    for (int d = 0; d < 16; ++d) shares[warp][g][16 * t + d] = sums[i][d % 8][d / 8] * share;
    __syncthreads();
    for (int element = threadIdx.x; element < heads * kSlice; element += blockDim.x) {
      const int head = element / kSlice, dimension = kSlice * i + element % kSlice;
      if (dimension >= p.head_size) continue;
      float sum = 0.f;
      for (int w = 0; w < warps; ++w) sum += shares[w][head][element % kSlice];
      if (p.splits > 1) {
        partial_of(head)[dimension] = sum;
      } else {
        static_cast<T*>(p.out)[(first_row + head) * p.head_size + dimension] = T(sum);
      }
    }
  }
#else
  __trap();
#endif
}

// A block takes one head, and a thread one dimension.
template <class T>
__global__ void __launch_bounds__(kMaxHeadSize) merge_splits_kernel(DecodeAttentionParams p) {
  await_earlier_kernels();
  const float* partial = p.partial + int64_t(blockIdx.x) * p.splits * (p.head_size + 1);
  float maximum = -INFINITY, total = 0.f, sum = 0.f;
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split, partial += p.head_size + 1) {
    const float log_total = partial[p.head_size], earlier = maximum;
    maximum = fmaxf(maximum, log_total);
    const float fading = __expf(earlier - shift_for(maximum)), weight = __expf(log_total - shift_for(maximum));
    total = total * fading + weight;
    sum = sum * fading + weight * partial[threadIdx.x];
  }
  static_cast<T*>(p.out)[int64_t(blockIdx.x) * p.head_size + threadIdx.x] = T(total == 0.f ? 0.f : sum / total);
}

int64_t tile_count(int batch, int heads, int kv_heads) {
  return int64_t(batch) * kv_heads * ceil_div(heads / kv_heads, kHeads);
}

// Where blocks must queue, several small ones on a multiprocessor cover each other's waits. A short row of a few wide
// heads is read sooner by twice the blocks.
int warps_for(int64_t tiles, int keys, int head_size) {
  if (tiles > multiprocessor_count()) return 4;
  return head_size > 128 || (head_size > 64 && tiles <= 32 && keys <= 2048) ? 8 : 16;
}

}  // namespace

int decode_attention_splits(int batch, int heads, int kv_heads, int keys, int head_size) {
  const int64_t tiles = tile_count(batch, heads, kv_heads),
                rounds = ceil_div(keys, warps_for(tiles, keys, head_size) * kKeys);
  if (rounds <= 2) return 1;  // merging takes about as long as a round
  return std::clamp<int64_t>(multiprocessor_count() / tiles, 1, std::min<int64_t>(rounds, kMaxSplits));
}

cudaError_t decode_attention(const DecodeAttentionParams& p, cudaStream_t stream) {
  const int64_t tiles = tile_count(p.batch, p.heads, p.kv_heads), blocks = tiles * p.splits;
  const int warps = warps_for(tiles, p.keys, p.head_size);
  return dispatch_half(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto kernel = p.head_size <= 64    ? decode_attention_kernel<T, 64>
                        : p.head_size <= 128 ? decode_attention_kernel<T, 128>
                                             : decode_attention_kernel<T, kMaxHeadSize>;
    const cudaError_t status = launch_early(kernel, grid_of(blocks), warps * kWarpSize, stream, p);
    if (status != cudaSuccess || p.splits == 1) return status;
    return launch_early(merge_splits_kernel<T>, grid_of(int64_t(p.batch) * p.heads), p.head_size, stream, p);
  });
}

}  // namespace fastpatch
