// Attention's gradients, for sm_80 and later. One kernel owns queries and walks their keys; a second owns keys and
// walks their queries. Each computes the weights again, which costs two products more than atomics would and gives the
// same bits on every run.
#include "kernels/attention/attention_bias_gradient.cuh"
#include "kernels/attention/attention_dropout.cuh"
#include "kernels/attention/attention_mma.cuh"
#include "kernels/attention/attention_statistics.cuh"

namespace fastpatch {
namespace {

constexpr int kOwn = kBackwardTile, kThreads = kOwn / 16 * kWarpSize;

// Sized to fit the 99 KB of shared memory that sm_86, sm_89 and sm_120 have. The bias table follows.
template <class T, int kHeadSize>
struct Tiles {
  static constexpr int kStep = kHeadSize == 64 ? 64 : 32, kResidentBlocks = kHeadSize == 64 ? 3 : 2;

  TokenTile<T, kHeadSize, kOwn> own[2];         // q and the incoming gradient, or k and v
  TokenTile<T, kHeadSize, kStep> walked[2][2];  // two stages of the other pair
  union {
    typename BiasGradient<kOwn, kStep>::Shared bias_gradient;
    QueryStatistics statistics[2][kStep / 2];
  };
};

#if __CUDA_ARCH__ >= 800

// From dot products to logits in base 2. The distance at (row, column) is corner + kSign * (column - row).
template <int kSign, int N>
__device__ void scale_and_bias(float (&scores)[N], const AttentionParams& p, const float* bias, int corner) {
  const float factor = p.scale * kLog2E;
  if (bias && kSign * corner - 15 < p.bias_radius && kSign * corner + 2 * N - 1 > -p.bias_radius) {
    const float* mine = bias + corner + kSign * (lane_column() - lane_row());
#pragma unroll
    for (int i = 0; i < N; ++i) scores[i] = fmaf(scores[i], factor, mine[kSign * (column_of(i) - 8 * half_of(i))]);
  } else {
    const float shift = bias ? bias[corner > 0 ? p.bias_radius : -p.bias_radius] : 0.f;
#pragma unroll
    for (float& score : scores) score = fmaf(score, factor, shift);
  }
}

// The keys that a block owns, in a batch of equal rows.
struct KeyTile {
  int batch, head, kv_head, first_key;

  __device__ KeyTile(const AttentionParams& p, unsigned index) {
    const unsigned tiles = (p.keys + kOwn - 1) / kOwn, slab = index / tiles;
    batch = slab / p.heads, head = slab % p.heads, kv_head = head / (p.heads / p.kv_heads);
    first_key = index % tiles * kOwn;
  }

  __device__ int queries(const AttentionParams& p) const { return p.queries; }
  __device__ int keys(const AttentionParams& p) const { return p.keys; }
};

// Texts have as many keys as queries, and so the same tiles of them.
struct TextKeyTile : TextTile<kOwn> {
  int first_key;

  __device__ TextKeyTile(const AttentionParams& p, unsigned index) : TextTile(p, index), first_key(first_query) {}
};

// The first query, and one past the last, of those whose mask may show a key of this tile.
__device__ int2 queries_that_see(const AttentionParams& p, const KeyTile& tile) {
  const uint32_t* ranges = mask_ranges(p, tile.batch);
  if (!ranges) return {0, p.queries};
  int begin = p.queries, end = 0;
  for (int group = threadIdx.x % kWarpSize; group < mask_groups(p.mask_rows); group += kWarpSize) {
    if (tile.first_key + kOwn <= ranges[2 * group] || tile.first_key >= ranges[2 * group + 1]) continue;
    begin = min(begin, group * kMaskGroup);
    end = p.mask_rows == 1 ? p.queries : min((group + 1) * kMaskGroup, p.queries);
  }
  return {__reduce_min_sync(~0u, begin), __reduce_max_sync(~0u, end)};
}

__device__ int2 queries_that_see(const AttentionParams& p, const TextKeyTile& tile) {
  int begin = tile.length, end = 0;
  for (int first = threadIdx.x % kWarpSize * kOwn; first < tile.length; first += kWarpSize * kOwn) {
    const int lowest = tile.range_of(p, first).first, past_highest = tile.range_of(p, first + kOwn - 1).end;
    if (tile.first_key + kOwn <= lowest || tile.first_key >= past_highest) continue;
    begin = min(begin, first), end = min(first + kOwn, tile.length);
  }
  return {__reduce_min_sync(~0u, begin), __reduce_max_sync(~0u, end)};
}

// Applies the queries' ranges to transposed scores. `first_key` is the first of this warp's 16.
template <int N>
__device__ void hide_by_ranges(float (&scores)[N], const AttentionParams& p, const TextKeyTile& tile, int first_query,
                               int first_key) {
  if (tile.range_of(p, first_query + 2 * N - 1).first <= first_key &&
      tile.range_of(p, first_query).end >= first_key + 16)
    return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const KeyRange range = tile.range_of(p, first_query + lane_column() + column_of(i));
    const int key = first_key + lane_row() + 8 * half_of(i);
    if (key < range.first || key >= range.end) scores[i] = -INFINITY;
  }
}

// Applies a mask with a row for each query to transposed scores. `key` is the first of this thread's two.
template <int N>
__device__ void hide_by_rows(float (&scores)[N], const AttentionParams& p, int batch, int first_query, int key) {
  const uint32_t* rows = mask_bits(p, batch);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (half_of(i)) continue;
    const int query = min(first_query + lane_column() + column_of(i), p.queries - 1);
    const uint32_t seen = bits_from(rows + int64_t(query) * mask_row_words(p.keys), key);
    if (!(seen & 1)) scores[i] = -INFINITY;
    if (!(seen & 4)) scores[i + 2] = -INFINITY;
  }
}

#endif

template <class T, int kHeadSize, class Walk>
__global__ void __launch_bounds__(kThreads, Tiles<T, kHeadSize>::kResidentBlocks)
    attention_backward_queries_kernel(const __grid_constant__ AttentionBackwardParams p) {
#if __CUDA_ARCH__ >= 800
  constexpr int kKeys = Tiles<T, kHeadSize>::kStep;
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Tiles<T, kHeadSize>*>(memory);
  auto &q = shared.own[0], &grad_out = shared.own[1];

  const typename Walk::template Tile<kOwn> tile(p, blockIdx.x);
  const typename Walk::template Blocks<kKeys> blocks(p, tile);
  const int queries = tile.queries(p), keys = tile.keys(p);
  const auto fetch_keys = [&](int step) {
    auto& [k, v] = shared.walked[step % 2];
    k.template fetch<kThreads>(p.k, tile.batch, tile.kv_head, blocks.span(step).first, keys, p.head_size);
    v.template fetch<kThreads>(p.v, tile.batch, tile.kv_head, blocks.span(step).first, keys, p.head_size);
  };
  if (blocks.count) {
    q.template fetch<kThreads>(p.q, tile.batch, tile.head, tile.first_query, queries, p.head_size);
    grad_out.template fetch<kThreads>(p.grad_out, tile.batch, tile.head, tile.first_query, queries, p.head_size);
    fetch_keys(0);
  }
  const float* bias =
      BiasTable<kKeys>::fill(reinterpret_cast<float*>(&shared + 1), p, tile.head, threadIdx.x, kThreads);
  const typename Walk::template Filter<kKeys> filter(p, tile, threadIdx.x / kWarpSize);
  const Dropout dropout(p, tile.batch, tile.head);

  const int64_t table = (tile.batch * ceil_div(p.queries, kOwn) + tile.first_query / kOwn) * p.heads + tile.head;
  BiasGradient<kOwn, kKeys> grad_bias{shared.bias_gradient,
                                      p.grad_bias + table * (2 * p.bias_radius + 1) + p.bias_radius, p.bias_radius};
  if (p.grad_bias) grad_bias.start();

  const QueryStatistics statistics = find_statistics<T, kHeadSize>(
      p, filter, tile.batch, tile.head, statistics_row<Walk, kOwn>(p, tile.batch, tile.head));

  float grad_q[kHeadSize / 2] = {};
  for (int step = 0; step < blocks.count; ++step) {
    const KeySpan span = blocks.span(step);
    const auto key_bits = filter.load_key_bits(span);
    const auto& [k, v] = shared.walked[step % 2];
    wait_for_copies();
    __syncthreads();
    if (step + 1 < blocks.count) fetch_keys(step + 1);

    float scores[kKeys / 2] = {}, grads[kKeys / 2] = {};
    k.add_dot_products(scores, q);
    v.add_dot_products(grads, grad_out);
    scale_and_bias<1>(scores, p, bias, span.first - filter.position());
    filter.hide_keys(scores, span, key_bits);
    if (p.seed) {
#pragma unroll
      for (int key = 0; key < kKeys; key += 16)
        drop(grads + key / 2, dropout.kept<false>(filter.first_query, span.first + key));
    }
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      grads[i] = fast_exp2(scores[i] - statistics.log2_sum[half_of(i)]) *
                 fmaf(grads[i], dropout.scale, -statistics.mean_grad[half_of(i)]);
    }
    uint32_t operand[kKeys / 4];
    to_operand<T>(grads, operand);
    if (p.grad_bias) grad_bias.add(grads, span.first - (tile.first_query + p.keys - p.queries));
    k.add_weighted(grad_q, operand);
  }
  if (p.grad_bias) grad_bias.finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = filter.first_query + lane_row() + 8 * half;
    if (query < queries) write_row<T>(grad_q, half, p.scale, p.grad_q, tile.batch, tile.head, query, p.head_size);
  }
#else
  __trap();
#endif
}

// Works on the transposed scores: a row is a key.
template <class T, int kHeadSize, class Walk>
__global__ void __launch_bounds__(kThreads, Tiles<T, kHeadSize>::kResidentBlocks)
    attention_backward_keys_kernel(const __grid_constant__ AttentionBackwardParams p) {
#if __CUDA_ARCH__ >= 800
  constexpr int kQueries = Tiles<T, kHeadSize>::kStep;
  extern __shared__ __align__(16) char memory[];
  auto& shared = *reinterpret_cast<Tiles<T, kHeadSize>*>(memory);
  auto &k = shared.own[0], &v = shared.own[1];

  const std::conditional_t<Walk::kTexts, TextKeyTile, KeyTile> tile(p, blockIdx.x);
  const int batch = tile.batch, head = tile.head, kv_head = tile.kv_head, queries = tile.queries(p),
            keys = tile.keys(p);
  const int tile_key = tile.first_key, first_key = tile_key + threadIdx.x / kWarpSize * 16;
  const int past = p.keys - p.queries;
  const int2 seeing = queries_that_see(p, tile);
  const int begin = max(seeing.x, p.causal ? max(tile_key - past, 0) / kQueries * kQueries : 0), end = seeing.y;
  const bool has_mask_rows = !Walk::kTexts && p.mask && p.mask_rows > 1;

  const auto fetch_queries = [&](int first) {
    auto& [q, grad_out] = shared.walked[first / kQueries % 2];
    q.template fetch<kThreads>(p.q, batch, head, first, queries, p.head_size);
    grad_out.template fetch<kThreads>(p.grad_out, batch, head, first, queries, p.head_size);
    if (const int pair = threadIdx.x; pair < kQueries / 2) {
      copy_async(&shared.statistics[first / kQueries % 2][pair],
                 statistics_row<Walk, kOwn>(p, batch, head) + first / 2 + pair, true);
    }
  };
  if (begin < end) {
    k.template fetch<kThreads>(p.k, batch, kv_head, tile_key, keys, p.head_size);
    v.template fetch<kThreads>(p.v, batch, kv_head, tile_key, keys, p.head_size);
    fetch_queries(begin);
  }
  const float* bias = BiasTable<kQueries>::fill(reinterpret_cast<float*>(&shared + 1), p, head, threadIdx.x, kThreads);
  const Dropout dropout(p, batch, head);

  float grad_k[kHeadSize / 2] = {}, grad_v[kHeadSize / 2] = {};
  for (int first = begin; first < end; first += kQueries) {
    const auto& [q, grad_out] = shared.walked[first / kQueries % 2];
    const QueryStatistics* statistics = shared.statistics[first / kQueries % 2] + lane_column() / 2;
    wait_for_copies();
    __syncthreads();
    if (first + kQueries < end) fetch_queries(first + kQueries);

    float scores[kQueries / 2] = {}, grads[kQueries / 2] = {};
    const int corner = first_key - (first + past);
    q.add_dot_products(scores, k);
    scale_and_bias<-1>(scores, p, bias, corner);
    if (p.causal && corner + 15 > 0) {
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        if (corner + lane_row() - lane_column() > column_of(i) - 8 * half_of(i)) scores[i] = -INFINITY;
      }
    }
    if constexpr (Walk::kTexts) hide_by_ranges(scores, p, tile, first, first_key);
    if (has_mask_rows) hide_by_rows(scores, p, batch, first, first_key + lane_row());
    grad_out.add_dot_products(grads, v);
    uint32_t weights[kQueries / 4], operand[kQueries / 4];
#pragma unroll
    for (int query = 0; query < kQueries; query += 16) {
      Pack<uint32_t, 4> kept = {~0u, ~0u, ~0u, ~0u};
      if (p.seed) drop(grads + query / 2, kept = dropout.kept<true>(first + query, first_key));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int i = query / 2 + 2 * word;
        const QueryStatistics pair = statistics[column_of(i) / 2];
        const float low = fast_exp2(scores[i] - pair.log2_sum[0]), high = fast_exp2(scores[i + 1] - pair.log2_sum[1]);
        weights[i / 2] = narrow_pair<T>(low, high) & kept[word];
        operand[i / 2] = narrow_pair<T>(low * fmaf(grads[i], dropout.scale, -pair.mean_grad[0]),
                                        high * fmaf(grads[i + 1], dropout.scale, -pair.mean_grad[1]));
      }
    }
    grad_out.add_weighted(grad_v, weights);
    q.add_weighted(grad_k, operand);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int key = first_key + lane_row() + 8 * half;
    if (key >= keys) continue;
    // Rows do not mix, so a padded key's is worked out like any other and dropped here.
    if (p.mask && !has_mask_rows && !(bits_from(mask_bits(p, batch), key) & 1)) {
#pragma unroll
      for (int i = 0; i < kHeadSize / 2; ++i) {
        if (half_of(i) == half) grad_k[i] = grad_v[i] = 0.f;
      }
    }
    write_row<T>(grad_k, half, p.scale, p.grad_k, batch, head, key, p.head_size);
    write_row<T>(grad_v, half, dropout.scale, p.grad_v, batch, head, key, p.head_size);
  }
#else
  __trap();
#endif
}

template <class T, int kHeadSize, class Walk>
cudaError_t launch(const AttentionBackwardParams& p, cudaStream_t stream) {
  const int bytes = sizeof(Tiles<T, kHeadSize>) + BiasTable<Tiles<T, kHeadSize>::kStep>::bytes(p);
  const unsigned query_tiles = Walk::template Tile<kOwn>::count(p);
  const unsigned key_tiles = Walk::kTexts ? query_tiles : grid_of(ceil_div(p.keys, kOwn) * p.heads * p.batch);
  const cudaError_t status = launch_with_shared(attention_backward_queries_kernel<T, kHeadSize, Walk>, query_tiles,
                                                kThreads, bytes, stream, p);
  if (status != cudaSuccess) return status;
  return launch_with_shared(attention_backward_keys_kernel<T, kHeadSize, Walk>, key_tiles, kThreads, bytes, stream, p);
}

}  // namespace

cudaError_t attention_backward_mma(AttentionBackwardParams p, cudaStream_t stream) {
  p.section_heads = 1;
  return dispatch_half(p.dtype, [&](auto tag) {
    return dispatch_value<64, 128>(std::max(power_of_two_for(p.head_size, 256), 64), [&](auto head_size) {
      using T = typename decltype(tag)::type;
      constexpr int kHeadSize = decltype(head_size)::value;
      return p.texts.count ? launch<T, kHeadSize, TextWalk>(p, stream) : launch<T, kHeadSize, DenseWalk>(p, stream);
    });
  });
}

}  // namespace fastpatch
