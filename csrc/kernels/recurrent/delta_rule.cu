// A block keeps some columns of one head's state in registers, and walks the tokens. Columns do not depend on each
// other, so only a norm makes a block take them all.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/shuffle.cuh"
#include "kernels/recurrent/delta_rule.h"
#include "kernels/recurrent/scalars.cuh"

namespace fastpatch {
namespace {

constexpr int kRows = 8, kBands = kLargestDeltaHead / kRows;  // a thread holds 4 columns of one band of rows
constexpr int kKeysPerLane = kLargestDeltaHead / kWarpSize;

// What a warp has fetched of one token.
template <int kValuesPerLane>
struct Fetched {
  uint32_t q[kKeysPerLane], k[kKeysPerLane], v[kValuesPerLane], gate[kValuesPerLane], decay, beta;
};

template <int kColumns>
struct alignas(16) Token {
  float q[kLargestDeltaHead], k[kLargestDeltaHead], v[kColumns], gate[kColumns];
  float decay, beta, q_dot_k;
};

__device__ float warp_sum(float x) {
#pragma unroll
  for (int offset = 1; offset < kWarpSize; offset *= 2) x += from_lane_xor(x, offset);
  return x;
}

template <int kColumns>
__global__ void __launch_bounds__(kBands* kColumns / 4) delta_rule_kernel(DeltaRuleParams p) {
  constexpr int kWarps = kBands * kColumns / 4 / kWarpSize, kValuesPerLane = kColumns / kWarpSize;
  // One token needs no more, and a small block can start beside the kernel before it.
  constexpr int kTile = kColumns == kWarpSize ? kWarps : 1;
  __shared__ Token<kColumns> tile[kTile];
  __shared__ alignas(16) float k_sums[kBands][kColumns], q_sums[kBands][kColumns], deltas[kColumns];
  __shared__ float squares[kValuesPerLane];

  const int parts = ceil_div(p.value_size, kColumns), first_column = blockIdx.x % parts * kColumns;
  const int head = blockIdx.x / parts % p.heads, batch = blockIdx.x / parts / p.heads;
  const int key_head = head / (p.heads / p.key_heads), columns = min(kColumns, p.value_size - first_column);
  const int thread = threadIdx.x, warp = thread / kWarpSize, lane = thread % kWarpSize;
  const int band = thread / (kColumns / 4), column = thread % (kColumns / 4) * 4;
  const int rows = column < columns ? p.key_size - band * kRows : 0;
  const int64_t corner =
      (int64_t(blockIdx.x / parts) * p.key_size + band * kRows) * p.value_size + first_column + column;
  const bool has_norm = kColumns == kLargestDeltaHead && p.norm.out;

  if (column % 32 / 4 < rows) {  // each of 8 neighbours asks for one row's 128 bytes
    prefetch({const_cast<float*>(p.state)}, corner - column % 32 + column % 32 / 4 * p.value_size);
  }
  if (thread < columns) prefetch(p.norm.weight, thread), prefetch(p.log_rate, head), prefetch(p.step_bias, head);
  await_earlier_kernels();

  const auto fetch_token = [&](int token) {
    Fetched<kValuesPerLane> fetched = {};
    if (warp >= kTile || token >= p.tokens) return fetched;
#pragma unroll
    for (int i = 0; i < kKeysPerLane; ++i) {
      const int feature = i * kWarpSize + lane;
      fetched.q[i] = fetch(p.q.array, p.q.offset(batch, token, key_head) + feature, feature < p.key_size);
      fetched.k[i] = fetch(p.k.array, p.k.offset(batch, token, key_head) + feature, feature < p.key_size);
    }
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      const int feature = i * kWarpSize + lane;
      fetched.v[i] = fetch(p.v.array, p.v.offset(batch, token, head) + first_column + feature, feature < columns);
      fetched.gate[i] =
          fetch(p.norm.gate.array, p.norm.gate.offset(batch, token, head) + feature, has_norm && feature < columns);
    }
    fetched.decay = fetch(p.decay.array, p.decay.offset(batch, token, head));
    fetched.beta = fetch(p.beta.array, p.beta.offset(batch, token, head));
    return fetched;
  };
  auto next = fetch_token(warp);
  const uint32_t log_rate = fetch(p.log_rate, head), step_bias = fetch(p.step_bias, head);
  const uint32_t norm_weight = fetch(p.norm.weight, thread, has_norm && thread < columns);
  Floats<4> state[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    state[row] = load_if<4>(p.state && row < rows, p.state + corner + row * p.value_size);
  }

  for (int first_token = 0; first_token < p.tokens; first_token += kTile) {
    if (warp < kTile) {
      Token<kColumns>& token = tile[warp];
      float q[kKeysPerLane], k[kKeysPerLane], q_dot_q = 0.f, k_dot_k = 0.f, q_dot_k = 0.f;
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i) {
        q[i] = value_of(p.q.array, next.q[i]), k[i] = value_of(p.k.array, next.k[i]);
        q_dot_q += q[i] * q[i], k_dot_k += k[i] * k[i], q_dot_k += q[i] * k[i];
      }
      const float q_scale = rsqrtf(warp_sum(q_dot_q) + kDeltaLengthEps) * rsqrtf(p.key_size);
      const float k_scale = rsqrtf(warp_sum(k_dot_k) + kDeltaLengthEps);
      q_dot_k = warp_sum(q_dot_k) * q_scale * k_scale;
#pragma unroll
      for (int i = 0; i < kKeysPerLane; ++i) {
        token.q[i * kWarpSize + lane] = q[i] * q_scale, token.k[i * kWarpSize + lane] = k[i] * k_scale;
      }
#pragma unroll
      for (int i = 0; i < kValuesPerLane; ++i) {
        token.v[i * kWarpSize + lane] = value_of(p.v.array, next.v[i]);
        if (has_norm) token.gate[i * kWarpSize + lane] = value_of(p.norm.gate.array, next.gate[i]);
      }
      float decay = value_of(p.decay.array, next.decay), beta = value_of(p.beta.array, next.beta);
      if (p.log_rate)
        decay = -expf(value_of(p.log_rate, log_rate)) * softplus(decay + value_of(p.step_bias, step_bias));
      if (lane == 0) token.decay = expf(decay), token.beta = p.beta_is_logit ? sigmoid(beta) : beta;
      if (lane == 0) token.q_dot_k = q_dot_k;
    }
    if constexpr (kTile > 1) next = fetch_token(first_token + kTile + warp);
    __syncthreads();

    for (int t = 0; t < min(kTile, p.tokens - first_token); ++t) {
      // The output comes from the old state too, so that one sum over the rows serves both.
      const Token<kColumns>& token = tile[t];
      const Floats<kRows> q = load<kRows>(token.q + band * kRows), k = load<kRows>(token.k + band * kRows);
      const float decay = token.decay;
      Floats<4> k_sum = {}, q_sum = {};
#pragma unroll
      for (int row = 0; row < kRows; ++row) k_sum = k_sum + state[row] * k[row], q_sum = q_sum + state[row] * q[row];
      store(&k_sums[band][column], k_sum), store(&q_sums[band][column], q_sum);
      __syncthreads();

      const int64_t target =
          ((int64_t(batch) * p.tokens + first_token + t) * p.heads + head) * p.value_size + first_column + thread;
      float gated = 0.f;
      if (thread < kColumns) {
        float recalled = 0.f, out = 0.f;
#pragma unroll
        for (int i = 0; i < kBands; ++i) recalled += k_sums[i][thread], out += q_sums[i][thread];
        const float delta = (token.v[thread] - decay * recalled) * token.beta;
        deltas[thread] = delta, out = decay * out + token.q_dot_k * delta;
        if (thread < columns) put(p.out, target, out);
        if (has_norm) {
          const float gate = token.gate[thread], square = warp_sum(out * out);
          if (lane == 0) squares[warp] = square;
          gated = out * (value_of(p.norm.weight, norm_weight) + p.norm.offset) * sigmoid(gate);
          if (p.norm.silu) gated *= gate;
        }
      }
      __syncthreads();

      if (has_norm && thread < columns) {
        float square = 0.f;
#pragma unroll
        for (int i = 0; i < kValuesPerLane; ++i) square += squares[i];
        put(p.norm.out, target, gated * rsqrtf(square / p.value_size + p.norm.eps));
      }
      const Floats<4> delta = load<4>(deltas + column);
#pragma unroll
      for (int row = 0; row < kRows; ++row) state[row] = state[row] * decay + delta * k[row];
    }
    if constexpr (kTile == 1) break;
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row < rows) store(p.new_state + corner + row * p.value_size, state[row]);
  }
}

}  // namespace

cudaError_t delta_rule(const DeltaRuleParams& p, cudaStream_t stream) {
  if (p.key_size > kLargestDeltaHead || p.value_size % 4) return cudaErrorInvalidValue;
  if (p.norm.out && (p.value_size > kLargestDeltaHead || p.tokens != 1)) return cudaErrorInvalidValue;
  const int columns = p.norm.out ? kLargestDeltaHead : kWarpSize;
  const auto kernel = p.norm.out ? delta_rule_kernel<kLargestDeltaHead> : delta_rule_kernel<kWarpSize>;
  const int64_t blocks = int64_t(p.batch) * p.heads * ceil_div(p.value_size, columns);
  return launch_early(kernel, grid_of(blocks), kBands * columns / 4, stream, p);
}

}  // namespace fastpatch
