// The gradients of q, k, the decay and beta, from what the scans have left. A block takes one chunk of a key head, and
// that head's value heads in turn. A warp takes 16 tokens, with half the keys or half the other tokens.
//
// With dS for the gradient of the next state, the gradient of Q K' is dOut E' * D, and that of K K' is -dV E' * D.
// Through the states, Q gets exp(y) dOut S', and K gets D[last] E dS' - exp(y) dV S'. A token's beta gets
// the dot product of its rows of dV and E, over beta.
#include "common/shuffle.cuh"
#include "kernels/recurrent/delta_chunks.cuh"
#include "kernels/recurrent/scalars.cuh"

namespace fastpatch {
namespace {

constexpr int kWarps = 2 * kTokenSquares, kThreads = kWarps * kWarpSize;
constexpr int kOwnKeys = kKeySquares / 2, kOwnTokens = kTokenSquares / 2;  // squares of a warp

// A number for each token, in parts that different warps have summed.
template <int kParts>
struct Partial {
  float parts[kParts][kChunk];

  __device__ float total(int token) const {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kParts; ++i) sum += parts[i][token];
    return sum;
  }
};

struct Shared {
  KeyTile q, k;
  Slice slice;
  union {
    ValueTile d_out;
    RowTile<kChunk, kChunk> d_qk;
  };
  union {
    ValueTile d_v;
    RowTile<kChunk, kChunk> d_kk;
  };
  Scales scales;
  // A token's decay scales every path from before it to it or after it. These sum each path's gradient times its
  // value, by the token at which it ends or starts.
  Partial<2> ending, to_next_state;
  Partial<kTokenSquares> to_later_tokens;
  float state_to_state[kWarps], from_here_on[kChunk], from_before[kChunk];
  float d_v_dot_error[kChunk];
  Partial<2> along_q, along_k;
};
static_assert(sizeof(Shared) <= 99 * 1024);

#if __CUDA_ARCH__ >= 800

inline __device__ float sum_over_lanes(float x, int first_offset, int end_offset) {
#pragma unroll
  for (int offset = first_offset; offset < end_offset; offset *= 2) x += from_lane_xor(x, offset);
  return x;
}

inline __device__ void store_row_sums(float* sums, const Square& x) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const float sum = sum_over_lanes((x[i] + x[i + 1]) + (x[i + 4] + x[i + 5]), 1, 4);
    if (column_of(0) == 0) sums[row_of(i)] = sum;
  }
}

inline __device__ void store_column_sums(float* sums, const Square& x) {
#pragma unroll
  for (int column = 0; column < 4; ++column) {
    const int i = column / 2 * 4 + column % 2;
    const float sum = sum_over_lanes(x[i] + x[i + 2], 4, kWarpSize);
    if (row_of(0) == 0) sums[column_of(i)] = sum;
  }
}

// What a warp owns of the block's matrices.
struct Share {
  int half, row, first_key, first_token;

  // Squares whose rows sum to this warp's part of the dot products of two matrices' rows.
  __device__ Square dots(const Square (&x)[kOwnKeys], KeyTile& tile) const {
    Square sum = {};
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) sum = sum + x[i] * widened(left_factor(tile, row, first_key + i * kSide));
    return sum;
  }

  // sums += weights keys, where only the lower triangle of the untransposed weights is not zero
  template <Read kRead>
  __device__ void add_keys(Square (&sums)[kOwnKeys], RowTile<kChunk, kChunk>& weights, KeyTile& keys) const {
    const int first = kRead == Read::kAsIs ? 0 : row, end = kRead == Read::kAsIs ? row + kSide : kChunk;
#pragma unroll 1
    for (int token = first; token < end; token += kSide) {
      const Factor left = left_factor<kRead>(weights, row, token);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) add_product(sums[i], left, right_factor(keys, token, first_key + i * kSide));
    }
  }

  // The scaling to unit length takes from a gradient its part along the vector. That is `along` times `x`.
  __device__ void store_across(const Window& target, const Square (&gradient)[kOwnKeys], KeyTile& x,
                               const Square& along, bool adds) const {
    Factor earlier[kOwnKeys] = {};
    const auto for_each_word = [&](int square, auto visit) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const int token = row + row_of(2 * word), key = first_key + square * kSide + column_of(2 * word);
        if (target.has(token, key)) visit(word, *reinterpret_cast<uint32_t*>(target.at(token, key)));
      }
    };
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (adds) for_each_word(i, [&](int word, uint32_t& stored) { earlier[i][word] = stored; });
    }
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const Square vectors = widened(left_factor(x, row, first_key + i * kSide));
      const Factor sum = rounded(gradient[i] + vectors * along * -1.f + widened(earlier[i]));
      for_each_word(i, [&](int word, uint32_t& stored) { stored = sum[word]; });
    }
  }
};

// The products that sum over the values.
struct Products {
  Square q_read[kOwnKeys], k_read[kOwnKeys], k_write[kOwnKeys];  // dOut S', dV S' and E dS'
  Square qk[kOwnTokens], kk[kOwnTokens];                         // dOut E' and dV E'
  float states;                                                  // this thread's part of the sum of S * dS

  __device__ void add(Shared& shared, const Share& own) {
    Slice& slice = shared.slice;
#pragma unroll 2
    for (int value = 0; value < kSliceValues; value += kSide) {
      const Factor d_out = left_factor(shared.d_out, own.row, value), d_v = left_factor(shared.d_v, own.row, value);
      const Factor errors = left_factor<Read::kTransposed>(slice.errors, own.row, value);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const Factor state = right_factor(slice.state, value, own.first_key + i * kSide);
        add_product(q_read[i], d_out, state), add_product(k_read[i], d_v, state);
        add_product(k_write[i], errors, right_factor(slice.d_next_state, value, own.first_key + i * kSide));
      }
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const Factor others = right_factor(slice.errors, value, own.first_token + i * kSide);
        add_product(qk[i], d_out, others), add_product(kk[i], d_v, others);
      }
    }
    for (int i = threadIdx.x * 8; i < kSliceValues * kKeySize; i += kThreads * 8) {
      add_elements(states, widen(load<8>(slice.state.at(0, 0) + i)) * widen(load<8>(slice.d_next_state.at(0, 0) + i)));
    }
  }
};

// Leaves the gradients of the dot products in shared memory, with the sums of the paths from token to token.
inline __device__ void weigh_pairs(Shared& shared, const Share& own, const Products& products, Square ending) {
  const Scales& scales = shared.scales;
  Square qk[kOwnTokens] = {}, kk[kOwnTokens] = {};
  add_dot_products(qk, kk, shared.q, shared.k, own.row, own.first_token);
#pragma unroll
  for (int square = 0; square < kOwnTokens; ++square) {
    const int first = own.first_token + square * kSide;
    Square d_qk, d_kk, paths;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = own.row + row_of(i), column = first + column_of(i);
      const float weight = scales.decay(row, column) * scales.k_scale[column] * scales.beta[column];
      d_qk[i] = column <= row ? products.qk[square][i] * weight * scales.q_scale[row] : 0.f;
      d_kk[i] = column < row ? -products.kk[square][i] * weight * scales.k_scale[row] : 0.f;
      paths[i] = column < row ? d_qk[i] * qk[square][i] + d_kk[i] * kk[square][i] : 0.f;
      if (column == row) shared.d_v_dot_error[row] = products.kk[square][i];
    }
    ending = ending + paths;
    store_column_sums(shared.to_later_tokens.parts[own.row / kSide] + first, paths);
    store_square(shared.d_qk, own.row, first, rounded(d_qk));
    store_square(shared.d_kk, own.row, first, rounded(d_kk));
  }
  store_row_sums(shared.ending.parts[own.half] + own.row, ending);
}

inline __device__ void add_head(Shared& shared, const Share& own, const Place& place, bool adds) {
  const DeltaChunksParams& p = place.p;
  const Scales& scales = shared.scales;
  Products products = {};
  for (int slice = 0; slice < slice_count(p.value_size); ++slice) {
    if (slice == 0) start_copy<kThreads>(shared.scales, &place.prepared()->scales);
    start_copy<kThreads>(shared.slice, place.slices() + slice);
    start_copy<kThreads>(shared.d_out, place.values(p.d_out, slice * kSliceValues));
    start_copy<kThreads>(shared.d_v, place.values(p.d_v, slice * kSliceValues));
    wait_for_copies();
    __syncthreads();
    products.add(shared, own);
    __syncthreads();
  }

  const float states = sum_over_lanes(products.states, 1, kWarpSize);
  if (lane_index() == 0) shared.state_to_state[threadIdx.x / kWarpSize] = states;
  store_row_sums(shared.to_next_state.parts[own.half] + own.row, own.dots(products.k_write, shared.k));
  Square d_q[kOwnKeys], d_k[kOwnKeys];
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) {
    d_q[i] = products.q_read[i] * by_row(scales.q_read + own.row);
    d_k[i] = products.k_read[i] * (by_row(scales.k_read + own.row) * -1.f);
  }
  const Square from_state = own.dots(d_q, shared.q) + own.dots(d_k, shared.k);
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) d_k[i] = d_k[i] + products.k_write[i] * by_row(scales.k_write + own.row);
  weigh_pairs(shared, own, products, from_state);
  __syncthreads();

  const int token = threadIdx.x;
  const bool has_token = token < min(kChunk, place.tokens_left());
  if (token < kChunk) {
    shared.from_here_on[token] = shared.ending.total(token) - shared.to_later_tokens.total(token);
    shared.from_before[token] = shared.to_next_state.total(token) * scales.k_write[token];
    const float d_beta = shared.d_v_dot_error[token] / scales.beta[token];
    if (has_token) put(p.d_beta.array, place.offset(p.d_beta, token), d_beta);
  }
  own.add_keys<Read::kAsIs>(d_q, shared.d_qk, shared.k), own.add_keys<Read::kAsIs>(d_k, shared.d_kk, shared.k);
  own.add_keys<Read::kTransposed>(d_k, shared.d_qk, shared.q);
  own.add_keys<Read::kTransposed>(d_k, shared.d_kk, shared.k);
  store_row_sums(shared.along_q.parts[own.half] + own.row, own.dots(d_q, shared.q));
  store_row_sums(shared.along_k.parts[own.half] + own.row, own.dots(d_k, shared.k));
  __syncthreads();

  const auto along = [&](const Partial<2>& dots, const float* scale) {
    const Square sum = by_row(dots.parts[0] + own.row) + by_row(dots.parts[1] + own.row);
    return sum * by_row(scale + own.row) * by_row(scale + own.row);
  };
  own.store_across(place.keys(p.d_q), d_q, shared.q, along(shared.along_q, scales.q_scale) * float(p.key_size), adds);
  own.store_across(place.keys(p.d_k), d_k, shared.k, along(shared.along_k, scales.k_scale), adds);
  if (has_token) {
    float sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += shared.state_to_state[warp];
    sum *= scales.whole_decay();
#pragma unroll 16
    for (int i = 0; i < kChunk; ++i) sum += i < token ? shared.from_before[i] : shared.from_here_on[i];
    put(p.d_decay.array, place.offset(p.d_decay, token), sum);
  }
  __syncthreads();
}

#endif

__global__ void __launch_bounds__(kThreads) delta_gradients_kernel(const __grid_constant__ DeltaChunksParams p) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int chunks = chunk_count(p.tokens), group = p.heads / p.key_heads;
  Place place = {p, int(blockIdx.x / p.key_heads / chunks), int(blockIdx.x % p.key_heads * group),
                 int(blockIdx.x / p.key_heads % chunks)};
  const int warp = threadIdx.x / kWarpSize, half = warp / kTokenSquares;
  const Share own = {half, warp % kTokenSquares * kSide, half * kKeySize / 2, half * kChunk / 2};
  start_copy<kThreads>(shared.q, place.keys(p.q)), start_copy<kThreads>(shared.k, place.keys(p.k));
  for (int i = 0; i < group; ++i, ++place.head) add_head(shared, own, place, i > 0);
#endif
}

}  // namespace

cudaError_t delta_chunk_gradients(const DeltaChunksParams& p, cudaStream_t stream) {
  const int64_t blocks = int64_t(p.batch) * p.key_heads * chunk_count(p.tokens);
  return launch_with_shared(delta_gradients_kernel, grid_of(blocks), kThreads, sizeof(Shared), stream, p);
}

}  // namespace fastpatch
