// Which attention weights dropout keeps. Each pass draws the mask again; ops/attention/dropout.py specifies it.
#pragma once

#include "common/mma.cuh"
#include "kernels/attention/attention_tile.cuh"

namespace fastpatch {

// Philox4x32-7 (Salmon et al., 2011).
inline __device__ uint4 philox(uint4 x, uint2 key) {
#pragma unroll
  for (uint32_t round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t(x.x) * 0xD2511F53u, third = uint64_t(x.z) * 0xCD9E8D57u;
    x = {uint32_t(third >> 32) ^ x.y ^ (key.x + round * 0x9E3779B9u), uint32_t(third),
         uint32_t(first >> 32) ^ x.w ^ (key.y + round * 0xBB67AE85u), uint32_t(first)};
  }
  return x;
}

struct Dropout {
  uint2 key;
  uint32_t slab, headroom;
  float scale;  // of the weights that stay

  __device__ Dropout(const AttentionParams& p, int batch, int head)
      : key(p.seed ? bit_cast<uint2>(*p.seed) : uint2{}),
        slab(batch * p.heads + head),
        headroom((kDropoutLevels - p.dropped_levels) * 0x10001u),
        scale(p.dropped_levels < kDropoutLevels ? float(kDropoutLevels) / (kDropoutLevels - p.dropped_levels) : 0.f) {}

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
      // A draw that stays carries into its half's top bit, which prmt then spreads.
      asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(masks[i]) : "r"((word & 0x7fff7fffu) + headroom));
    }
    return masks;
  }
};

}  // namespace fastpatch
