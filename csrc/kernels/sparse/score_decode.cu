#include <cfloat>

#include "common/mma.cuh"
#include "kernels/attention/attention_tile.cuh"
#include "kernels/sparse/select_blocks.h"

namespace fastpatch {
namespace {

constexpr int kWarps = 4;

template <int kHeadSize>
constexpr int kBlocksInFlight = 512 / kHeadSize;  // for each warp

template <class T>
__device__ void summarize_completed_group(const SelectionParams& p, int batch, int kv_head, int position) {
  const int first = position / kKeyGroup * kKeyGroup, feature = threadIdx.x * 8;
  if (position != first + kKeyGroup - 1 || feature >= p.head_size) return;
  Floats<8> sum = {};
  int count = 0;
#pragma unroll
  for (int key = first; key < first + kKeyGroup; ++key) {
    const bool real = p.key_mask[batch * p.mask_stride + key];
    sum = sum + widen(load_if<8>(real, head_start<T>(p.k, batch, kv_head) + key * p.k.token_stride + feature));
    count += real;
  }
  T* summary = head_start<T>(p.summaries, batch, kv_head) + first / kKeyGroup * p.summaries.token_stride;
  store(summary + feature, narrow<T>(sum * (1.f / max(count, 1))));
}

// A block of keys is the eight columns of an mma, whose rows are heads. Lane 4g + t loads features of group g and of
// head g, permuted alike. One more thread block for each kv head summarises a group that the query completes.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    score_decode_kernel(const __grid_constant__ SelectionParams p, int runs) {
#if __CUDA_ARCH__ >= 800
  using Words = Pack<uint32_t, 4>;
  constexpr int kBlocks = kBlocksInFlight<kHeadSize>, kGroups = kListKeys / kKeyGroup;
  const int lane = threadIdx.x % kWarpSize, g = lane / 4, t = lane % 4, sharers = p.heads / p.kv_heads;
  const int slab = blockIdx.x / (runs + 1), run = blockIdx.x % (runs + 1);
  const int batch = slab / p.kv_heads, kv_head = slab % p.kv_heads;
  await_earlier_kernels();
  const int position = *p.position, first_block = (run * kWarps + threadIdx.x / kWarpSize) * kBlocks;
  const bool is_dense = p.dense_until && position < p.dense_until[slab];
  if (run == runs) return summarize_completed_group<T>(p, batch, kv_head, position);
  if (is_dense || first_block * kListKeys > position) return;

  const auto fetch = [&](Words(&words)[kHeadSize / 32], bool exists, const T* row) {
#pragma unroll
    for (int i = 0; i < kHeadSize / 32; ++i) {
      words[i] = bit_cast<Words>(load_if<8>(exists && 32 * i + 8 * t < p.head_size, row + 32 * i + 8 * t));
    }
  };
  Words means[kBlocks][kHeadSize / 32];
  uint8_t marks[kBlocks][2];
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) {
    const int group = (first_block + i) * kGroups + g, key = (first_block + i) * kListKeys + 2 * lane;
    fetch(means[i], group < position / kKeyGroup,
          head_start<T>(p.summaries, batch, kv_head) + group * p.summaries.token_stride);
#pragma unroll
    for (int j = 0; j < 2; ++j) marks[i][j] = key + j <= position ? p.key_mask[batch * p.mask_stride + key + j] : 0;
  }

  for (int first_head = 0; first_head < sharers; first_head += 8) {
    const int head = kv_head * sharers + first_head + g;
    Words query[kHeadSize / 32];
    fetch(query, first_head + g < sharers, head_start<T>(p.q, batch, head));
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      float scores[4] = {};
#pragma unroll
      for (int word = 0; word < kHeadSize / 8; word += 2) {
        const uint32_t a[4] = {query[word / 4][word % 4], 0, query[word / 4][word % 4 + 1], 0};
        mma<T>(scores, a, &means[i][word / 4][word % 4]);
      }
      const uint32_t real = __ballot_sync(~0u, marks[i][0] | marks[i][1]);  // four bits to a group
      const int block = first_block + i;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const bool seen = (real >> 4 * (2 * t + j) & 15) && block * kGroups + 2 * t + j < position / kKeyGroup;
        scores[j] = seen ? scores[j] * p.scale : -INFINITY;
      }
      // A block whose only real keys are the newest gets the lowest finite score.
      const float largest = fmaxf(Group<>{4}.reduce_in_warp(fmaxf(scores[0], scores[1]), Max{}), -FLT_MAX);
      const float sum = Group<>{4}.reduce_in_warp(__expf(scores[0] - largest) + __expf(scores[1] - largest), Sum{});
      if (t == 0 && first_head + g < sharers && block * kListKeys <= position) {
        p.scores[(int64_t(batch) * p.heads + head) * p.lists.room() + block] = !real        ? -INFINITY
                                                                               : sum == 0.f ? -FLT_MAX
                                                                                            : largest + __logf(sum);
      }
    }
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t score_for_decode(const SelectionParams& p, cudaStream_t stream) {
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    constexpr int kHeadSize = decltype(head_size)::value;
    const int runs = ceil_div(p.keys, kListKeys * kWarps * kBlocksInFlight<kHeadSize>);
    return launch_early(score_decode_kernel<typename decltype(tag)::type, kHeadSize>,
                        grid_of(int64_t(runs + 1) * p.batch * p.kv_heads), kWarps * kWarpSize, stream, p, runs);
  });
}

}  // namespace fastpatch
