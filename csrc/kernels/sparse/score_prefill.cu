// The first pass over the summaries finds each query group's log-sum-exp, and the second adds up the shares.
#include "common/mma.cuh"
#include "kernels/attention/attention_tile.cuh"
#include "kernels/sparse/select_blocks.h"

namespace fastpatch {
namespace {

constexpr int kWarps = 8, kRows = 16 * kWarps;  // of query groups
constexpr int kTileRows = kListQueries / kQueryGroup;
constexpr int kColumns = 64;  // key groups in a step
static_assert(kTileRows == 8 && kListKeys / kKeyGroup == 8);

template <int kHeadSize>
constexpr int kPitch = kHeadSize + 8;  // the 8 rows of a matrix fall in different banks

// A warp takes two tiles. The groups of a step are laid out so that lane 4g + t gets the scores of 16t to 16t + 15,
// which are two whole blocks, for row g of either tile.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarps* kWarpSize, kHeadSize <= 128 ? 2 : 1)
    score_prefill_kernel(const __grid_constant__ SelectionParams p, int bands) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char shared[];
  const auto stage = [&](int turn) { return reinterpret_cast<T*>(shared) + turn % 2 * kColumns * kPitch<kHeadSize>; };
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4;
  const int slabs = p.batch * p.heads, slab = blockIdx.x % slabs, batch = slab / p.heads, head = slab % p.heads;
  const int band = bands - 1 - blockIdx.x / slabs;  // the longest first
  const int first_row = band * kRows + 16 * warp;
  const int rows = (p.queries + kQueryGroup - 1) / kQueryGroup, groups = (p.keys + kKeyGroup - 1) / kKeyGroup;
  const int earlier = p.keys - p.queries;
  const int seen_keys = p.causal ? min(earlier + (band + 1) * kRows * kQueryGroup, p.keys) : p.keys;
  const int steps = (seen_keys - 1) / (kColumns * kKeyGroup) + 1;
  const T* summaries = head_start<T>(p.summaries, batch, head / (p.heads / p.kv_heads));

  const auto fetch = [&](int turn) {
    constexpr int kPacks = kHeadSize / 8;
    const int feature = threadIdx.x % kPacks * 8, first = turn % steps * kColumns;
#pragma unroll
    for (int pass = 0; pass < kColumns; pass += kWarps * kWarpSize / kPacks) {
      const int column = pass + threadIdx.x / kPacks, group = first + column % 8 / 2 * 16 + column / 8 * 2 + column % 2;
      const bool valid = group < groups && feature < p.head_size;
      copy_async(stage(turn) + column * kPitch<kHeadSize> + feature,
                 valid ? summaries + group * p.summaries.token_stride + feature : summaries, valid);
    }
  };
  fetch(0);

  uint32_t query[kHeadSize / 16][4];
#pragma unroll
  for (int i = 0; i < kHeadSize / 4; ++i) {
    const int row = first_row + g + i % 2 * 8, feature = i / 2 * 8 + 2 * t;
    const T* source = head_start<T>(p.q, batch, head) + row * p.q.token_stride + feature;
    query[i / 4][i % 4] = bit_cast<uint32_t>(load_if<2>(row < rows && feature < p.head_size, source));
  }

  const float factor = p.scale * kLog2E;
  float maximum[2] = {-INFINITY, -INFINITY}, sum[2] = {}, log_sum[2] = {};
  for (int turn = 0; turn < 2 * steps; ++turn) {
    const int first_group = (turn < steps ? turn : turn - steps) * kColumns + 16 * t;
    uint32_t real = first_group + 8 < groups ? 0xffff : 0xff;  // the second block may not exist
    if (p.packed_mask && first_group < groups) {
      const uint32_t* row = p.packed_mask + int64_t(batch) * mask_words(1, p.keys) + mask_header_words(1);
      const auto words = load<4>(row + first_group / 4);
      const uint32_t bits = words[0] | words[1] | words[2] | words[3];  // two for each group
      real = 0;
#pragma unroll
      for (int i = 0; i < 16; ++i) real |= uint32_t((bits >> 2 * i & 3) != 0) << i;
    }
    wait_for_copies();
    __syncthreads();
    if (turn + 1 < 2 * steps) fetch(turn + 1);

    float scores[kColumns / 2] = {};
    const T* k_rows = stage(turn) + (lane / 16 * 8 + lane % 8) * kPitch<kHeadSize> + lane / 8 % 2 * 8;
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 16) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t b[4];
        load_matrices<false>(b, k_rows + column * kPitch<kHeadSize> + feature);
        mma<T>(scores + column / 2, query[feature / 16], b);
        mma<T>(scores + column / 2 + 4, query[feature / 16], b + 2);
      }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto score = [&](int group) -> float& { return scores[group / 2 * 4 + 2 * half + group % 2]; };
      const int position = earlier + (first_row + g + 8 * half) * kQueryGroup;
      const int past = (p.causal ? position / kKeyGroup : groups) - first_group;
      if (const uint32_t seen = real & ((1u << max(min(past, 16), 0)) - 1); seen != 0xffff) {
#pragma unroll
        for (int group = 0; group < 16; ++group) score(group) = seen >> group & 1 ? score(group) : -INFINITY;
      }
      float anchor = log_sum[half];
      if (turn < steps) {
        float largest = -INFINITY;
#pragma unroll
        for (int group = 0; group < 16; ++group) largest = fmaxf(largest, score(group));
        largest = fmaxf(maximum[half], largest * factor);
        anchor = largest == -INFINITY ? 0.f : largest;
        sum[half] *= fast_exp2(maximum[half] - anchor), maximum[half] = largest;
      }
      Floats<2> shares = {};
#pragma unroll
      for (int group = 0; group < 16; ++group) shares[group / 8] += fast_exp2(fmaf(score(group), factor, -anchor));
      if (turn < steps) {
        sum[half] += shares[0] + shares[1];
        if (turn + 1 < steps) continue;
        const float largest = Group<>{4}.reduce_in_warp(maximum[half], Max{});
        log_sum[half] =
            largest + __log2f(Group<>{4}.reduce_in_warp(sum[half] * fast_exp2(maximum[half] - largest), Sum{}));
      } else {
        shares = Group<>{kTileRows, 4}.reduce_in_warp(shares, Sum{}) * (1.f / kTileRows);
        const int tile = first_row / kTileRows + half;
        if (g == 0 && tile < p.tiles() && first_group < groups) {
          int* list = p.lists[int64_t(slab) * p.tiles() + tile];
          store(reinterpret_cast<float*>(list + BlockLists::kHeader + first_group / 8),
                Floats<2>{real & 0xff ? shares[0] : -1.f, real >> 8 ? shares[1] : -1.f});
        }
      }
    }
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t score_for_prefill(const SelectionParams& p, cudaStream_t stream) {
  const int bands = ceil_div(p.tiles(), kRows / kTileRows);
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    constexpr int kHeadSize = decltype(head_size)::value;
    return launch_with_shared(score_prefill_kernel<typename decltype(tag)::type, kHeadSize>,
                              grid_of(int64_t(bands) * p.batch * p.heads), kWarps * kWarpSize,
                              2 * kColumns * kPitch<kHeadSize> * 2, stream, p, bands);
  });
}

}  // namespace fastpatch
