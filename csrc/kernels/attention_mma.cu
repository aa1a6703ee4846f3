// The portable attention kernel, for sm_80 and later. Values load during q k^T, and the next keys during p v.
#include "common/mma.cuh"
#include "kernels/attention_tile.cuh"

namespace fastpatch {
namespace {

// Sized to fit the 99 KB of shared memory that sm_86, sm_89 and sm_120 have.
template <int kHeadSize>
struct Tiling {
  static constexpr int kQueries = kHeadSize == 64 ? 128 : 64;
  static constexpr int kKeys = kHeadSize == 256 ? 32 : 64;
  static constexpr int kThreads = kQueries / 16 * kWarpSize;
  static constexpr int kPitch = kHeadSize + 8;  // the 8 rows of a matrix fall in different banks
  static constexpr int kTileBytes = (kQueries + 2 * kKeys) * kPitch * 2;
};

template <class T, int kHeadSize, bool kListed>
__global__ void __launch_bounds__(Tiling<kHeadSize>::kThreads, 2)
    attention_mma_kernel(const __grid_constant__ AttentionParams p) {
#if __CUDA_ARCH__ >= 800
  using Shape = Tiling<kHeadSize>;
  constexpr int kKeys = Shape::kKeys, kPitch = Shape::kPitch;
  extern __shared__ __align__(16) char shared[];
  T* q_tile = reinterpret_cast<T*>(shared);
  T* k_tile = q_tile + Shape::kQueries * kPitch;
  T* v_tile = k_tile + kKeys * kPitch;

  const QueryTile<Shape::kQueries> tile(p, blockIdx.x);
  const KeyBlocks<kKeys, kListed> blocks(p, tile);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  const auto fetch = [&](T* target, const HeadArray& source, int head, int first, int rows, int length) {
    constexpr int kPacks = kHeadSize / 8;
    const T* start = head_start<T>(source, tile.batch, head);
    const int column = threadIdx.x % kPacks * 8;
#pragma unroll
    for (int pass = 0; pass < rows; pass += Shape::kThreads / kPacks) {
      const int row = pass + threadIdx.x / kPacks;
      const bool valid = first + row < length && column < p.head_size;
      copy_async(target + row * kPitch + column, valid ? start + (first + row) * source.token_stride + column : start,
                 valid);
    }
  };
  if (blocks.count) {
    fetch(q_tile, p.q, tile.head, tile.first_query, Shape::kQueries, p.queries);
    fetch(k_tile, p.k, tile.kv_head, blocks.span(0).first, kKeys, p.keys);
  }
  float* table = reinterpret_cast<float*>(shared + Shape::kTileBytes);
  Softmax<kKeys, kListed> softmax{p, key_mask_row(p, tile.batch),
                                  BiasTable<kKeys>::fill(table, p, tile.head, threadIdx.x, Shape::kThreads),
                                  tile.first_query + 16 * warp};

  const T* q_rows = q_tile + (16 * warp + lane % 16) * kPitch + lane / 16 * 8;
  const T* k_rows = k_tile + (lane / 16 * 8 + lane % 8) * kPitch + lane / 8 % 2 * 8;
  const T* v_rows = v_tile + lane % 16 * kPitch + lane / 16 * 8;
  float out[kHeadSize / 2] = {};
  for (int step = 0; step < blocks.count; ++step) {
    const KeySpan span = blocks.span(step);
    const auto key_bits = softmax.load_key_bits(span);
    wait_for_copies();
    __syncthreads();
    fetch(v_tile, p.v, tile.kv_head, span.first, kKeys, p.keys);

    float scores[kKeys / 2] = {};
    uint32_t a[4], b[4];
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 16) {
      load_matrices<false>(a, q_rows + feature);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        load_matrices<false>(b, k_rows + key * kPitch + feature);
        mma<T>(scores + key / 2, a, b);
        mma<T>(scores + key / 2 + 4, a, b + 2);
      }
    }
    wait_for_copies();
    __syncthreads();
    if (step + 1 < blocks.count) fetch(k_tile, p.k, tile.kv_head, blocks.span(step + 1).first, kKeys, p.keys);

    uint32_t weights[kKeys / 4];
    softmax.update(scores, span, key_bits);
    softmax.correct(out);
    softmax.template to_operand<T>(scores, weights);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int feature = 0; feature < kHeadSize; feature += 16) {
        load_matrices<true>(b, v_rows + key * kPitch + feature);
        mma<T>(out + feature / 2, weights + key / 4, b);
        mma<T>(out + feature / 2 + 4, weights + key / 4, b + 2);
      }
    }
  }
  softmax.template write<T>(out, tile.batch, tile.head);
#else
  __trap();
#endif
}

}  // namespace

cudaError_t attention_mma(const AttentionParams& p, cudaStream_t stream) {
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    using T = typename decltype(tag)::type;
    constexpr int kHeadSize = decltype(head_size)::value;
    using Shape = Tiling<kHeadSize>;
    return launch_with_shared(
        p.lists.data ? attention_mma_kernel<T, kHeadSize, true> : attention_mma_kernel<T, kHeadSize, false>,
        QueryTile<Shape::kQueries>::count(p), Shape::kThreads, Shape::kTileBytes + BiasTable<Shape::kKeys>::bytes(p),
        stream, p);
  });
}

}  // namespace fastpatch
