// Which elements dropout keeps. No mask is stored: each kernel draws it again, as ops/dropout/masks.py specifies.
#pragma once

#include "common/dropout.h"
#include "common/pack.cuh"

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

// Takes two draws, and sets all bits in the half of each one that stays.
inline __device__ uint32_t kept_pair(uint32_t draws, int dropped_levels) {
  // A draw that stays carries into its half's top bit, which prmt then spreads.
  uint32_t mask = (draws & 0x7fff7fffu) + (kDropoutLevels - dropped_levels) * 0x10001u;
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(mask));
  return mask;
}

// The factor for the elements that stay.
__host__ __device__ inline float dropout_scale(int dropped_levels) {
  return dropped_levels < kDropoutLevels ? float(kDropoutLevels) / (kDropoutLevels - dropped_levels) : 0.f;
}

// The mask of a contiguous tensor, eight elements at a time. Make it only once earlier kernels have ended.
struct DropoutMask {
  uint2 key;
  uint32_t site;
  int dropped_levels;

  __device__ explicit DropoutMask(const DropoutParams& p)
      : key(p.dropped_levels ? bit_cast<uint2>(*p.seed) : uint2{}), site(p.site), dropped_levels(p.dropped_levels) {}

  // For the elements from `first`, a multiple of eight, with all 16 bits set for each one that stays.
  __device__ Pack<uint32_t, 4> kept(int64_t first) const {
    auto words = bit_cast<Pack<uint32_t, 4>>(philox({uint32_t(first >> 3), uint32_t(first >> 35), site, 0}, key));
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = kept_pair(words[i], dropped_levels);
    return words;
  }

  // The same elements' factors: 0, or the scale.
  __device__ Floats<8> factors(int64_t first) const {
    const auto halves = bit_cast<Pack<uint16_t, 8>>(kept(first));
    Floats<8> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = halves[i] ? dropout_scale(dropped_levels) : 0.f;
    return result;
  }
};

}  // namespace fastpatch
