// A block makes one Chunk.
#include "kernels/recurrent/delta_chunks.cuh"
#include "kernels/recurrent/scalars.cuh"

namespace fastpatch {
namespace {

constexpr int kThreads = 2 * kChunk;

struct Shared {
  union {
    KeyTile q;
    float system[kChunk][kChunk + 4];  // below_diagonal(K K' * D)
  };
  union {
    KeyTile k;
    float inverse[kChunk][kChunk + 4];
  };
  Scales scales;
  float decays[kChunk];
};

#if __CUDA_ARCH__ >= 800

inline __device__ float inverse_length(const Bf16* row) {
  Floats<8> squares = {};
#pragma unroll 4
  for (int key = 0; key < kKeySize; key += 8) {
    const Floats<8> x = widen(load<8>(row + key));
    squares = squares + x * x;
  }
  float sum = kDeltaLengthEps;
  add_elements(sum, squares);
  return rsqrtf(sum);
}

// A thread finds one column by forward substitution, in fp32.
inline __device__ void invert(Shared& shared, int column) {
  Floats<4> found[kChunk / 4] = {};
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    Floats<4> sums = {};
#pragma unroll
    for (int i = 0; 4 * i < row; ++i) sums = sums + load<4>(&shared.system[row][4 * i]) * found[i];
    const float value = row == column ? 1.f : -((sums[0] + sums[1]) + (sums[2] + sums[3]));
    shared.inverse[row][column] = found[row / 4][row % 4] = value;
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 4) delta_prepare_kernel(const __grid_constant__ DeltaChunksParams p) {
#if __CUDA_ARCH__ >= 800
  __shared__ Shared shared;
  Scales& scales = shared.scales;
  const int chunks = chunk_count(p.tokens), token = threadIdx.x % kChunk, first_row = threadIdx.x / kWarpSize * kSide;
  const Place place = {p, int(blockIdx.x / p.heads / chunks), int(blockIdx.x % p.heads),
                       int(blockIdx.x / p.heads % chunks)};
  const bool is_first_half = threadIdx.x < kChunk;
  Chunk& result = *place.prepared();

  start_copy<kThreads>(shared.q, place.keys(p.q)), start_copy<kThreads>(shared.k, place.keys(p.k));
  const Sequence& gate = is_first_half ? p.decay : p.beta;
  const uint32_t bits = fetch(gate.array, place.offset(gate, token), token < place.tokens_left());
  const float value = value_of(gate.array, bits);
  if (is_first_half) shared.decays[token] = value;
  if (!is_first_half) scales.beta[token] = p.d_out.array && fabsf(value) < kLeastBeta ? kLeastBeta : value;
  wait_for_copies();
  __syncthreads();

  // The second half sums the decays after each token. A difference of two running sums would be less exact.
  float decays = 0.f;
#pragma unroll 16
  for (int i = 0; i < kChunk; ++i) decays += (i <= token) == is_first_half ? shared.decays[i] : 0.f;
  if (is_first_half) {
    scales.log_decay[token] = decays;
    scales.q_scale[token] = inverse_length(shared.q.at(token, 0)) * rsqrtf(p.key_size);
  } else {
    scales.k_scale[token] = inverse_length(shared.k.at(token, 0));
    scales.k_write[token] = scales.k_scale[token] * scales.beta[token] * expf(decays);
  }
  Square qk[kTokenSquares] = {}, kk[kTokenSquares] = {};
  add_dot_products(qk, kk, shared.q, shared.k, first_row, 0);
  __syncthreads();

  if (is_first_half) {
    scales.q_read[token] = scales.q_scale[token] * expf(decays);
    scales.k_read[token] = scales.k_scale[token] * expf(decays);
  }
#pragma unroll
  for (int square = 0; square < kTokenSquares; ++square) {
    if (square * kSide > first_row) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = first_row + row_of(i), column = square * kSide + column_of(i);
      const float weight = scales.decay(row, column) * scales.beta[column] * scales.k_scale[column];
      qk[square][i] = column <= row ? qk[square][i] * weight * scales.q_scale[row] : 0.f;
      shared.system[row][column] = column < row ? kk[square][i] * weight * scales.k_scale[row] : 0.f;
    }
    store_square(result.scores, first_row, square * kSide, rounded(qk[square]));
  }
  __syncthreads();
  if (is_first_half) invert(shared, token);
  __syncthreads();

  for (int column = 0; column <= first_row; column += kSide) {
    Square square;
#pragma unroll
    for (int i = 0; i < 8; ++i) square[i] = shared.inverse[first_row + row_of(i)][column + column_of(i)];
    const auto terms = split<kStateTerms>(square);
#pragma unroll
    for (int i = 0; i < kStateTerms; ++i) {
      if (i < kBackwardTerms || !p.d_out.array) store_square(result.inverse[i], first_row, column, terms[i]);
    }
  }
  static_assert(sizeof(Scales) <= kThreads * sizeof(uint4));
  if (threadIdx.x < sizeof(Scales) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&result.scales)[threadIdx.x] = reinterpret_cast<const uint4*>(&scales)[threadIdx.x];
  }
#endif
}

}  // namespace

int64_t delta_scratch_bytes(int batch, int tokens, int heads, int value_size, bool is_backward) {
  const int64_t each = sizeof(Chunk) + (is_backward ? slice_count(value_size) * sizeof(Slice) : 0);
  return each * batch * heads * chunk_count(tokens);
}

cudaError_t prepare_delta_chunks(const DeltaChunksParams& p, cudaStream_t stream) {
  if (p.key_size > kKeySize || p.key_size % 8 || p.value_size % 8) return cudaErrorInvalidValue;
  delta_prepare_kernel<<<grid_of(int64_t(p.batch) * p.heads * chunk_count(p.tokens)), kThreads, 0, stream>>>(p);
  return cudaGetLastError();
}

}  // namespace fastpatch
