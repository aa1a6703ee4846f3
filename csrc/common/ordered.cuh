// Floats as unsigned integers in the same order, which can be searched bit by bit and packed with an index.
#pragma once

#include <cstdint>

namespace fastpatch {

// Both zeros are equal, and NaN is the largest, as in torch's sorts. No float gives zero.
inline __device__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value);
  return value != value ? UINT32_MAX : bits <= 0x80000000u ? bits | 0x80000000u : ~bits;
}

inline __device__ float ordered_value(uint32_t bits) {
  return __uint_as_float(bits & 0x80000000u ? bits ^ 0x80000000u : ~bits);
}

// The largest of these has the largest value, and the lowest index among equals.
inline __device__ uint64_t ranking_key(float value, int index) {
  return uint64_t(ordered_bits(value)) << 32 | uint32_t(INT32_MAX - index);
}

inline __device__ float ranked_value(uint64_t key) { return ordered_value(uint32_t(key >> 32)); }
inline __device__ int ranked_index(uint64_t key) { return INT32_MAX - int(uint32_t(key)); }

}  // namespace fastpatch
