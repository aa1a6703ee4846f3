// The gated delta rule, a token at a time. With q and k scaled to unit length, each token does
//   state *= exp(decay);  state += beta * outer(k, v - k @ state);  out = q @ state / sqrt(key_size)
#pragma once

#include "kernels/recurrent/sequence.h"

namespace fastpatch {

constexpr int kLargestDeltaHead = 128;  // of keys; of values too, with a norm
constexpr float kDeltaLengthEps = 1e-6f;

// An RMS norm of each head's output, times an activated gate.
struct HeadNorm {
  Sequence gate;
  Array weight;  // [value_size]
  Array out;     // like the rule's; absent if there is no norm
  float eps, offset;
  bool silu;  // or else a sigmoid
};

struct DeltaRuleParams {
  Sequence q, k, v;      // a head of q and k serves heads / key_heads successive heads of v
  Sequence decay, beta;  // a number for each head
  // [heads], or both absent. With them, the decay is -exp(log_rate) * softplus(decay + step_bias).
  Array log_rate, step_bias;
  bool beta_is_logit;
  const float* state;  // [batch, heads, key_size, value_size] on 16 bytes, or null for zeros
  float* new_state;    // may be `state`
  Array out;           // [batch, tokens, heads, value_size]
  HeadNorm norm;
  int batch, tokens, heads, key_heads;
  int key_size, value_size;  // the latter a multiple of 4
};

cudaError_t delta_rule(const DeltaRuleParams& params, cudaStream_t stream);

}  // namespace fastpatch
