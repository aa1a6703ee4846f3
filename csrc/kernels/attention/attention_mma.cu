// The portable attention kernel, for sm_80 and later. Values load during q k^T, and the next keys during p v.
#include "kernels/attention/attention_dropout.cuh"
#include "kernels/attention/attention_mma.cuh"
#include "kernels/attention/attention_texts.cuh"

namespace fastpatch {
namespace {

// Sized to fit the 99 KB of shared memory that sm_86, sm_89 and sm_120 have.
template <class T, int kHeadSize>
struct Tiles {
  static constexpr int kQueries = kHeadSize == 64 && sizeof(T) == 2 ? 128 : 64;
  static constexpr int kKeys = kHeadSize * sizeof(T) == 512 ? 32 : 64;
  static constexpr int kThreads = kQueries / 16 * kWarpSize;
  static constexpr int kResidentBlocks = sizeof(T) == 4 && kHeadSize < 128 ? 3 : 2;

  TokenTile<T, kHeadSize, kQueries> q;
  TokenTile<T, kHeadSize, kKeys> k, v;
};

template <class T, int kHeadSize, class Walk>
__global__ void __launch_bounds__(Tiles<T, kHeadSize>::kThreads, Tiles<T, kHeadSize>::kResidentBlocks)
    attention_mma_kernel(const __grid_constant__ AttentionParams p) {
#if __CUDA_ARCH__ >= 800
  using Shared = Tiles<T, kHeadSize>;
  constexpr int kKeys = Shared::kKeys, kThreads = Shared::kThreads;
  constexpr bool kMayDrop = !Walk::kListed;
  extern __shared__ __align__(16) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);

  const typename Walk::template Tile<Shared::kQueries> tile(p, blockIdx.x);
  const typename Walk::template Blocks<kKeys> blocks(p, tile);
  const auto fetch = [&](auto& target, const HeadArray& source, int first_key) {
    target.template fetch<kThreads>(source, tile.batch, tile.kv_head, first_key, tile.keys(p), p.head_size);
  };
  if (blocks.count) {
    shared.q.template fetch<kThreads>(p.q, tile.batch, tile.head, tile.first_query, tile.queries(p), p.head_size);
    fetch(shared.k, p.k, blocks.span(0).first);
  }
  const float* bias =
      BiasTable<kKeys>::fill(reinterpret_cast<float*>(&shared + 1), p, tile.head, threadIdx.x, kThreads);
  Softmax<typename Walk::template Filter<kKeys>> softmax{{p, tile, int(threadIdx.x / kWarpSize)}, bias};

  float out[kHeadSize / 2] = {};
  for (int step = 0; step < blocks.count; ++step) {
    const KeySpan span = blocks.span(step);
    const auto key_bits = softmax.load_key_bits(span);
    wait_for_copies();
    __syncthreads();
    fetch(shared.v, p.v, span.first);

    float scores[kKeys / 2] = {};
    shared.k.add_dot_products(scores, shared.q);
    wait_for_copies();
    __syncthreads();
    if (step + 1 < blocks.count) fetch(shared.k, p.k, blocks.span(step + 1).first);

    softmax.update(scores, span, key_bits);
    softmax.correct(out);
    if constexpr (std::is_same_v<T, float>) {
      shared.v.add_weighted(out, scores);
    } else {
      uint32_t weights[kKeys / 4];
      to_operand<T>(scores, weights);
      if (kMayDrop && p.seed) {
        const Dropout dropout(p, tile.batch, tile.head);
#pragma unroll
        for (int key = 0; key < kKeys; key += 16) {
          const auto kept = dropout.kept<false>(softmax.first_query, span.first + key);
#pragma unroll
          for (int i = 0; i < 4; ++i) weights[key / 4 + i] &= kept[i];
        }
      }
      shared.v.add_weighted(out, weights);
    }
  }
  softmax.template write<T>(out, tile.batch, tile.head, kMayDrop ? Dropout(p, tile.batch, tile.head).scale : 1.f);
#else
  __trap();
#endif
}

template <class T, int kHeadSize, class Walk>
cudaError_t launch(const AttentionParams& p, cudaStream_t stream) {
  using Shared = Tiles<T, kHeadSize>;
  return launch_with_shared(attention_mma_kernel<T, kHeadSize, Walk>, Walk::template Tile<Shared::kQueries>::count(p),
                            Shared::kThreads, sizeof(Shared) + BiasTable<Shared::kKeys>::bytes(p), stream, p);
}

}  // namespace

cudaError_t attention_mma(const AttentionParams& p, cudaStream_t stream) {
  if (p.dtype == DType::kFloat32) {
    if (p.seed || p.lists.data) return cudaErrorInvalidValue;
    return dispatch_value<32, 64, 128>(std::max(power_of_two_for(p.head_size, 512), 32), [&](auto head_size) {
      constexpr int kHeadSize = decltype(head_size)::value;
      return p.texts.count ? launch<float, kHeadSize, TextWalk>(p, stream)
                           : launch<float, kHeadSize, DenseWalk>(p, stream);
    });
  }
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    using T = typename decltype(tag)::type;
    constexpr int kHeadSize = decltype(head_size)::value;
    if (p.texts.count) return launch<T, kHeadSize, TextWalk>(p, stream);
    return p.lists.data ? launch<T, kHeadSize, ListedWalk>(p, stream) : launch<T, kHeadSize, DenseWalk>(p, stream);
  });
}

}  // namespace fastpatch
