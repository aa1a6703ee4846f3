// Carries the state through the chunks, or its gradient back through them.
//
// All matrices are transposed here, so that a row is a value. A warp keeps 16 rows of the state in registers, and each
// of its products has the result of an earlier one as its left factor. So warps share only what they read.
#include "kernels/recurrent/delta_chunks.cuh"

namespace fastpatch {
namespace {

constexpr int kThreads = kSliceValues / kSide * kWarpSize;

struct Stage {
  KeyTile q, k;
  ValueTile values;  // of v, or on the way back of the output's gradient
  Chunk chunk;
};

#if __CUDA_ARCH__ >= 800

enum class Pass { kOutputs, kStates, kGradients };

template <Pass kPass>
constexpr int kInverseTerms = kPass == Pass::kOutputs ? kStateTerms : kBackwardTerms;

using State = Square[kKeySquares];
using Tokens = Square[kTokenSquares];

// Calls `visit(value, index)` for this lane's part of a state, with the index that each has in a whole one.
template <class Visitor>
__device__ void for_each_value(State& state, const Place& place, int first_value, Visitor visit) {
  const DeltaChunksParams& p = place.p;
  const int64_t start = (int64_t(place.batch) * p.heads + place.head) * p.key_size * p.value_size;
#pragma unroll
  for (int i = 0; i < kKeySquares * 8; ++i) {
    const int key = i / 8 * kSide + column_of(i % 8), value = first_value + row_of(i % 8);
    if (key < p.key_size && value < p.value_size) visit(state[i / 8][i % 8], start + key * p.value_size + value);
  }
}

// result = (state keys') * scales
template <int kTerms>
__device__ void read_state(Tokens& result, const State& state, KeyTile& keys, const float* scales) {
  ProductSum<kTerms> sums[kTokenSquares];
#pragma unroll
  for (int key = 0; key < kKeySquares; ++key) {
    const auto left = split<kTerms>(state[key]);
#pragma unroll
    for (int i = 0; i < kTokenSquares; ++i) {
      sums[i].add(left, right_factor<Read::kTransposed>(keys, key * kSide, i * kSide));
    }
  }
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) result[i] = sums[i].total() * by_column(scales + i * kSide);
}

// state = state * decay + (tokens * scales) keys
template <int kTerms>
__device__ void write_state(State& state, float decay, const Tokens& tokens, const float* scales, KeyTile& keys) {
  Pack<Factor, kTerms> left[kTokenSquares];
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) left[i] = split<kTerms>(tokens[i] * by_column(scales + i * kSide));
#pragma unroll
  for (int key = 0; key < kKeySquares; ++key) {
    ProductSum<kTerms> sum;
#pragma unroll
    for (int i = 0; i < kTokenSquares; ++i) sum.add(left[i], right_factor(keys, i * kSide, key * kSide));
    state[key] = state[key] * decay + sum.total();
  }
}

// result = start + tokens lower, for the terms of a lower triangular matrix, or of its transpose
template <Read kRead, int kTerms>
__device__ void mix_tokens(Tokens& result, const Tokens& start, const Tokens& tokens, TokenTile* lower) {
  ProductSum<kTerms> sums[kTokenSquares];
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) sums[i].large = start[i];
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) {
    const auto left = split<kTerms>(tokens[i]);
#pragma unroll
    for (int j = 0; j < kTokenSquares; ++j) {
      if (kRead == Read::kAsIs ? j > i : j < i) continue;
      Pack<Factor, kTerms> right;
#pragma unroll
      for (int term = 0; term < kTerms; ++term) right[term] = right_factor<kRead>(lower[term], i * kSide, j * kSide);
      sums[j].add(left, right);
    }
  }
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) result[i] = sums[i].total();
}

// Only the squares on and below the diagonal.
inline __device__ void start_copy_of_lower(TokenTile& target, const TokenTile& source) {
  const int block_row = threadIdx.x / kChunk, block_column = threadIdx.x % kChunk / 8, row = threadIdx.x % 8;
#pragma unroll
  for (int square = 0; square < kTokenSquares; ++square) {
    if (block_column / 2 > square) continue;
    copy_async(target.values[2 * square + block_row][block_column][row],
               source.values[2 * square + block_row][block_column][row], true);
  }
}

inline __device__ void load_tokens(Tokens& tokens, ValueTile& tile, int first_value) {
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) {
    tokens[i] = widened(left_factor<Read::kTransposed>(tile, first_value, i * kSide));
  }
}

inline __device__ void store_tokens(const Window& window, const Tokens& tokens) {
#pragma unroll
  for (int i = 0; i < kTokenSquares; ++i) {
    const Factor factor = rounded(tokens[i]);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int token = i * kSide + word / 2 * 8 + row_of(0), value = word % 2 * 8 + column_of(0);
      const uint32_t pair = transpose_matrix(factor[word]);
      if (window.has(token, value)) *reinterpret_cast<uint32_t*>(window.at(token, value)) = pair;
    }
  }
}

template <Pass kPass>
__device__ void pass_chunk(State& state, Stage& stage, const Place& place, int slice) {
  constexpr int kTerms = kPass == Pass::kOutputs ? kStateTerms : 1;
  const int row = threadIdx.x / kWarpSize * kSide, first_value = slice * kSliceValues + row;
  Chunk& chunk = stage.chunk;
  const Scales& scales = chunk.scales;
  Slice& kept = place.slices()[slice];
#pragma unroll
  for (int key = 0; key < kKeySquares && kPass != Pass::kOutputs; ++key) {
    store_square(kPass == Pass::kStates ? kept.state : kept.d_next_state, row, key * kSide, rounded(state[key]));
  }
  const Tokens zeros = {};
  if constexpr (kPass == Pass::kGradients) {
    Tokens d_out, d_errors, d_v;
    read_state<1>(d_errors, state, stage.k, scales.k_write);
    load_tokens(d_out, stage.values, row);
    mix_tokens<Read::kAsIs, 1>(d_errors, d_errors, d_out, &chunk.scores);
    write_state<1>(state, scales.whole_decay(), d_out, scales.q_read, stage.q);
    mix_tokens<Read::kAsIs, kInverseTerms<kPass>>(d_v, zeros, d_errors, chunk.inverse);
    store_tokens(place.values(place.p.d_v, first_value), d_v);
#pragma unroll
    for (int i = 0; i < kTokenSquares; ++i) d_v[i] = d_v[i] * -1.f;
    write_state<1>(state, 1.f, d_v, scales.k_read, stage.k);
  } else {
    Tokens recalled, values, errors;
    read_state<kTerms>(recalled, state, stage.k, scales.k_read);
    load_tokens(values, stage.values, row);
#pragma unroll
    for (int i = 0; i < kTokenSquares; ++i) values[i] = values[i] + recalled[i] * -1.f;
    mix_tokens<Read::kTransposed, kInverseTerms<kPass>>(errors, zeros, values, chunk.inverse);
    if constexpr (kPass == Pass::kOutputs) {
      Tokens out;
      read_state<1>(out, state, stage.q, scales.q_read);
      mix_tokens<Read::kTransposed, 1>(out, out, errors, &chunk.scores);
      store_tokens(place.values(place.p.out, first_value), out);
    } else {
#pragma unroll
      for (int i = 0; i < kTokenSquares; ++i) store_square(kept.errors, row, i * kSide, rounded(errors[i]));
    }
    write_state<kTerms>(state, scales.whole_decay(), errors, scales.k_write, stage.k);
  }
}

// With a second stage, the next chunk arrives during the work on this one.
template <Pass kPass>
__device__ void scan(const DeltaChunksParams& p, int block, bool has_two_stages) {
  extern __shared__ uint4 memory[];
  constexpr bool kGoesBack = kPass == Pass::kGradients;
  const int slices = slice_count(p.value_size), chunks = chunk_count(p.tokens), slice = block % slices;
  const int batch = block / slices / p.heads, head = block / slices % p.heads;
  const int first_value = slice * kSliceValues + threadIdx.x / kWarpSize * kSide;
  const auto place_of = [&](int step) { return Place{p, batch, head, kGoesBack ? chunks - 1 - step : step}; };
  const auto stage_of = [&](int step) -> Stage& { return reinterpret_cast<Stage*>(memory)[step & has_two_stages]; };

  State state = {};
  if (const float* first = kGoesBack ? p.d_new_state : p.state) {
    for_each_value(state, place_of(0), first_value, [&](float& value, int64_t index) { value = first[index]; });
  }
  for (int step = -has_two_stages; step < chunks; ++step) {
    wait_for_copies();
    __syncthreads();
    if (const int next = step + has_two_stages; next < chunks) {
      const Place place = place_of(next);
      Stage& stage = stage_of(next);
      start_copy<kThreads>(stage.k, place.keys(p.k));
      start_copy<kThreads>(stage.values, place.values(kGoesBack ? p.d_out : p.v, slice * kSliceValues));
      const Chunk* chunk = place.prepared();
      start_copy<kThreads>(stage.chunk.scales, &chunk->scales);
#pragma unroll
      for (int i = 0; i < kInverseTerms<kPass>; ++i) start_copy_of_lower(stage.chunk.inverse[i], chunk->inverse[i]);
      if constexpr (kPass != Pass::kStates) {
        start_copy<kThreads>(stage.q, place.keys(p.q)), start_copy_of_lower(stage.chunk.scores, chunk->scores);
      }
    }
    if (!has_two_stages) {
      wait_for_copies();
      __syncthreads();
    }
    if (step >= 0) pass_chunk<kPass>(state, stage_of(step), place_of(step), slice);
  }
  if (float* last = kGoesBack ? p.d_state : p.new_state; last && kPass != Pass::kStates) {
    for_each_value(state, place_of(0), first_value, [&](float& value, int64_t index) { last[index] = value; });
  }
}

#endif

__global__ void __launch_bounds__(kThreads)
    delta_scan_kernel(const __grid_constant__ DeltaChunksParams p, bool has_two_stages) {
#if __CUDA_ARCH__ >= 800
  scan<Pass::kOutputs>(p, blockIdx.x, has_two_stages);
#endif
}

// The two scans do not depend on each other, and neither need fill the GPU.
__global__ void __launch_bounds__(kThreads)
    delta_scan_backward_kernel(const __grid_constant__ DeltaChunksParams p, bool has_two_stages) {
#if __CUDA_ARCH__ >= 800
  if (blockIdx.x < gridDim.x / 2) {
    scan<Pass::kGradients>(p, blockIdx.x, has_two_stages);
  } else {
    scan<Pass::kStates>(p, blockIdx.x - gridDim.x / 2, has_two_stages);
  }
#endif
}

}  // namespace

cudaError_t scan_delta_chunks(const DeltaChunksParams& p, cudaStream_t stream) {
  const bool is_backward = bool(p.d_out.array);
  const int64_t blocks = int64_t(p.batch) * p.heads * slice_count(p.value_size) * (is_backward ? 2 : 1);
  // Where there are blocks enough, two that share a multiprocessor hide each other's loads instead.
  const bool has_two_stages = blocks <= multiprocessor_count() &&
                              2 * int(sizeof(Stage)) <= device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return launch_with_shared(is_backward ? delta_scan_backward_kernel : delta_scan_kernel, grid_of(blocks), kThreads,
                            (1 + has_two_stages) * sizeof(Stage), stream, p, has_two_stages);
}

}  // namespace fastpatch
