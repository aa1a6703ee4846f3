// A block keeps some rows of one head's state in registers, and walks the tokens. A few lanes share a row.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "common/shuffle.cuh"
#include "kernels/recurrent/scalars.cuh"
#include "kernels/recurrent/state_space.h"

namespace fastpatch {
namespace {

constexpr int kBlock = 256, kTile = kBlock / kWarpSize;  // each warp fetches one token of a tile
constexpr int kPacks = 4;                                // of 4 values, that a thread holds

template <int kStateSize>
struct Fetched {
  uint32_t b[kStateSize / kWarpSize], c[kStateSize / kWarpSize], x, step;
};

template <int kStateSize>
struct alignas(16) Token {
  float b[kStateSize], c[kStateSize], x[kWarpSize];
  float step, decay;
};

template <int kStateSize>
constexpr int kRows = kBlock * 4 * kPacks / kStateSize;

template <int kStateSize>
__global__ void __launch_bounds__(kBlock) state_space_kernel(StateSpaceParams p) {
  constexpr int kLanes = kBlock / kRows<kStateSize>;
  static_assert(kRows<kStateSize> <= kWarpSize);
  __shared__ Token<kStateSize> tile[kTile];

  const int parts = ceil_div(p.head_size, kRows<kStateSize>), first_row = blockIdx.x % parts * kRows<kStateSize>;
  const int head = blockIdx.x / parts % p.heads, batch = blockIdx.x / parts / p.heads;
  const int group = head / (p.heads / p.groups), rows = min(kRows<kStateSize>, p.head_size - first_row);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int row = threadIdx.x / kLanes, column = threadIdx.x % kLanes * 4;
  const int columns = row < rows ? p.state_size - column : 0;  // that are left, from this thread's first
  const int64_t start = (int64_t(blockIdx.x / parts) * p.head_size + first_row + row) * p.state_size + column;

  if (row < rows && column * 8 < p.state_size) prefetch({const_cast<float*>(p.state)}, start + column * 7);
  if (threadIdx.x == 0) prefetch(p.rate, head), prefetch(p.step_bias, head), prefetch(p.skip, head);
  await_earlier_kernels();

  const auto fetch_token = [&](int token) {
    Fetched<kStateSize> fetched = {};
    if (token >= p.tokens) return fetched;
#pragma unroll
    for (int i = 0; i < kStateSize / kWarpSize; ++i) {
      const int feature = i * kWarpSize + lane;
      fetched.b[i] = fetch(p.b.array, p.b.offset(batch, token, group) + feature, feature < p.state_size);
      fetched.c[i] = fetch(p.c.array, p.c.offset(batch, token, group) + feature, feature < p.state_size);
    }
    fetched.x = fetch(p.x.array, p.x.offset(batch, token, head) + first_row + lane, lane < rows);
    fetched.step = fetch(p.step.array, p.step.offset(batch, token, head));
    return fetched;
  };
  auto next = fetch_token(warp);
  const uint32_t rate_bits = fetch(p.rate, head), step_bias = fetch(p.step_bias, head), skip = fetch(p.skip, head);
  const uint32_t gate = fetch(p.gate.array, p.gate.offset(batch, 0, head) + first_row + row, row < rows);
  Floats<4> state[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    state[i] = load_if<4>(p.state && i * 4 * kLanes < columns, p.state + start + i * 4 * kLanes);
  }
  const float rate = p.rate_is_log ? -expf(value_of(p.rate, rate_bits)) : value_of(p.rate, rate_bits);

  for (int first_token = 0; first_token < p.tokens; first_token += kTile) {
    if (first_token) __syncthreads();
#pragma unroll
    for (int i = 0; i < kStateSize / kWarpSize; ++i) {
      tile[warp].b[i * kWarpSize + lane] = value_of(p.b.array, next.b[i]);
      tile[warp].c[i * kWarpSize + lane] = value_of(p.c.array, next.c[i]);
    }
    tile[warp].x[lane] = value_of(p.x.array, next.x);
    float step = softplus(value_of(p.step.array, next.step) + value_of(p.step_bias, step_bias));
    step = step < p.shortest_step ? p.shortest_step : step;  // unlike fmaxf, this keeps NaN
    step = step > p.longest_step ? p.longest_step : step;
    if (lane == 0) tile[warp].step = step, tile[warp].decay = expf(step * rate);
    next = fetch_token(first_token + kTile + warp);
    __syncthreads();

    for (int t = 0; t < min(kTile, p.tokens - first_token); ++t) {
      const Token<kStateSize>& token = tile[t];
      const float x = token.x[row], input = x * token.step, decay = token.decay;
      Floats<4> sums = {};
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        state[i] = state[i] * decay + load<4>(token.b + column + i * 4 * kLanes) * input;
        sums = sums + state[i] * load<4>(token.c + column + i * 4 * kLanes);
      }
      float out = (sums[0] + sums[1]) + (sums[2] + sums[3]);
#pragma unroll
      for (int offset = 1; offset < kLanes; offset *= 2) out += from_lane_xor(out, offset);
      if (column == 0 && row < rows) {
        const int64_t target =
            ((int64_t(batch) * p.tokens + first_token + t) * p.heads + head) * p.head_size + first_row + row;
        out += x * value_of(p.skip, skip);
        put(p.out, target, out);
        if (p.gated) put(p.gated, target, out * value_of(p.gate.array, gate) * sigmoid(value_of(p.gate.array, gate)));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (i * 4 * kLanes < columns) store(p.new_state + start + i * 4 * kLanes, state[i]);
  }
}

template <int kStateSize>
cudaError_t launch(const StateSpaceParams& p, cudaStream_t stream) {
  const int64_t blocks = int64_t(p.batch) * p.heads * ceil_div(p.head_size, kRows<kStateSize>);
  return launch_early(state_space_kernel<kStateSize>, grid_of(blocks), kBlock, stream, p);
}

}  // namespace

cudaError_t state_space(const StateSpaceParams& p, cudaStream_t stream) {
  if (p.state_size > kLargestStateSize || p.state_size % 4 || (p.gated && p.tokens != 1)) return cudaErrorInvalidValue;
  return p.state_size <= kLargestStateSize / 2 ? launch<kLargestStateSize / 2>(p, stream)
                                               : launch<kLargestStateSize>(p, stream);
}

}  // namespace fastpatch
