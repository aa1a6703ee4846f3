// The gated delta rule of delta_rule.h and its gradients, in chunks of 64 tokens on tensor cores, for bf16.
//
// Within a chunk, let Q and K be the scaled queries and keys, S the state before it, y the running sum of the decays,
// and D[i, j] = exp(y[i] - y[j]) * beta[j] for j <= i. Row i of E is the error v - k @ state that token i sees:
//   E = inverse(I + below_diagonal(K K' * D)) (V - exp(y) K S)
//   out = exp(y) Q S + (Q K' * D) E
//   next S = exp(y[last]) S + K' (D[last] E)
// Only S passes from chunk to chunk, and its columns do not depend on each other. It is kept in fp32.
#pragma once

#include "kernels/recurrent/sequence.h"

namespace fastpatch {

// Rows of q, k, v and `d_out` start on 16 bytes. Results and states are contiguous.
struct DeltaChunksParams {
  Sequence q, k, v, decay, beta;
  const float* state;  // or null for zeros
  void* scratch;       // of delta_scratch_bytes(), on 16 bytes
  int batch, tokens, heads, key_heads;
  int key_size, value_size;  // multiples of 8, and the former at most 128

  Sequence out;  // The forward pass writes these two.
  float* new_state;

  Sequence d_out;            // Absent in the forward pass.
  const float* d_new_state;  // or null for zeros
  Sequence d_q, d_k, d_v, d_decay, d_beta;
  float* d_state;  // null if `state` is
};

int64_t delta_scratch_bytes(int batch, int tokens, int heads, int value_size, bool is_backward);

// Both passes start with these two. The backward pass finds the states again, so that only the inputs need saving.
cudaError_t prepare_delta_chunks(const DeltaChunksParams& params, cudaStream_t stream);
cudaError_t scan_delta_chunks(const DeltaChunksParams& params, cudaStream_t stream);
cudaError_t delta_chunk_gradients(const DeltaChunksParams& params, cudaStream_t stream);

}  // namespace fastpatch
