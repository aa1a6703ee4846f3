// Which attention weights dropout keeps. Each pass draws the mask again; ops/attention/dropout.py specifies it.
#pragma once

#include "common/dropout.cuh"
#include "common/mma.cuh"
#include "kernels/attention/attention_tile.cuh"

namespace fastpatch {

struct Dropout {
  uint2 key;
  uint32_t slab;
  int dropped_levels;
  float scale;  // of the weights that stay

  __device__ Dropout(const AttentionParams& p, int batch, int head)
      : key(p.seed ? bit_cast<uint2>(*p.seed) : uint2{}),
        slab(batch * p.heads + head),
        dropped_levels(p.dropped_levels),
        scale(dropout_scale(p.dropped_levels)) {}

  // For 16 queries and 16 keys, laid out as an A operand, with all bits set in each half that stays.
  // The operand's rows are queries, or keys if `kTransposed`.
  template <bool kTransposed>
  __device__ Pack<uint32_t, 4> kept(unsigned first_query, unsigned first_key) const {
    const auto random =
        bit_cast<Pack<uint32_t, 4>>(philox({first_query / 16, first_key / 16, slab, threadIdx.x % kWarpSize}, key));
    Pack<uint32_t, 4> masks;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = kTransposed ? transpose_matrix(random[i / 2 + i % 2 * 2]) : random[i];
      masks[i] = kept_pair(word, dropped_levels);
    }
    return masks;
  }
};

// Zeros the gradients of the 8 weights that an operand's masks drop.
inline __device__ void drop(float* grads, const Pack<uint32_t, 4>& kept) {
#pragma unroll
  for (int i = 0; i < 8; ++i) grads[i] = kept[i / 2] & (i % 2 ? 0x10000u : 1u) ? grads[i] : 0.f;
}

}  // namespace fastpatch
