// Single values of a type that is known only at run time. Fetching is apart from widening, so that a thread can have
// all its loads in flight before it uses the first.
#pragma once

#include "common/pack.cuh"

namespace fastpatch {

// Zero unless `wanted`, or if the array is absent.
inline __device__ uint32_t fetch(Array array, int64_t index, bool wanted = true) {
  uint32_t bits = 0;
  const bool is_wide = array.dtype == DType::kFloat32;
  if (wanted && array && is_wide) bits = static_cast<const uint32_t*>(array.data)[index];
  if (wanted && array && !is_wide) bits = static_cast<const uint16_t*>(array.data)[index];
  return bits;
}

inline __device__ float value_of(Array array, uint32_t bits) {
  const float half = __half2float(__ushort_as_half(uint16_t(bits)));
  return array.dtype == DType::kFloat16 ? half : __uint_as_float(array.dtype == DType::kFloat32 ? bits : bits << 16);
}

inline __device__ void put(Array array, int64_t index, float value) { store_floats<1>(array, index, {value}); }

// Unlike a load, this is safe before await_earlier_kernels(), whatever those kernels write.
inline __device__ void prefetch(Array array, int64_t index) {
  if (!array) return;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(array.data) + index * size_of(array.dtype)));
}

inline __device__ float softplus(float x) { return x > 20.f ? x : log1pf(expf(x)); }

}  // namespace fastpatch
