// Mamba-2's state space model, a token at a time. With dt = clamp(softplus(step + step_bias)), each token does
//   state = exp(dt * rate) * state + dt * outer(x, b);  out = state @ c + skip * x
#pragma once

#include "kernels/recurrent/sequence.h"

namespace fastpatch {

constexpr int kLargestStateSize = 256;

struct StateSpaceParams {
  Sequence x, step;             // `step` has a number for each head
  Sequence b, c;                // a head of these serves heads / groups successive heads of x
  Array rate, step_bias, skip;  // [heads]
  bool rate_is_log;             // if so, the rate is -exp(rate)
  float shortest_step, longest_step;
  const float* state;  // [batch, heads, head_size, state_size] on 16 bytes, or null for zeros
  float* new_state;    // may be `state`
  Array out;           // [batch, tokens, heads, head_size]
  Sequence gate;       // like x, or absent; only for one token
  Array gated;         // takes out * silu(gate)
  int batch, tokens, heads, groups;
  int head_size, state_size;  // the latter a multiple of 4
};

cudaError_t state_space(const StateSpaceParams& params, cudaStream_t stream);

}  // namespace fastpatch
