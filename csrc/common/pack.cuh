// Vector loads and stores, and their conversion to and from fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/dtype.h"

namespace fastpatch {

// Elements in the widest access, 16 bytes.
template <class T>
constexpr int kPackSize = 16 / sizeof(T);

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N>
using Floats = Pack<float, N>;

template <class T, int N>
__device__ Pack<T, N> operator+(Pack<T, N> a, const Pack<T, N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] += b[i];
  return a;
}

template <int N>
__device__ Floats<N> operator*(Floats<N> a, const Floats<N>& b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b[i];
  return a;
}

template <int N>
__device__ Floats<N> operator+(Floats<N> a, float b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] += b;
  return a;
}

template <int N>
__device__ Floats<N> operator*(Floats<N> a, float b) {
#pragma unroll
  for (int i = 0; i < N; ++i) a[i] *= b;
  return a;
}

template <int N>
__device__ void add_elements(float& total, const Floats<N>& a) {
#pragma unroll
  for (int i = 0; i < N; ++i) total += a[i];
}

// By value: a memcpy straight from global memory forgets the alignment, and loads one byte at a time.
template <class To, class From>
__device__ To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Copying through a built-in type keeps the compiler from splitting an access into its elements.
template <int kBytes>
using Bits =
    std::conditional_t<kBytes == 2, uint16_t,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 8, uint2,
                                                             std::conditional_t<kBytes == 16, uint4, Pack<uint4, 2>>>>>;

template <int N, class T>
__device__ Pack<T, N> load(const T* source) {
  return bit_cast<Pack<T, N>>(*reinterpret_cast<const Bits<sizeof(T) * N>*>(source));
}

// Zeros unless `wanted`. With a branch instead, the compiler moves a use of one load ahead of the next load, and they
// wait in turn. There is no cache hint: on an H200, no_allocate and evict_first each cost about 5%.
template <int N, class T>
__device__ Pack<T, N> load_if(bool wanted, const T* source) {
  if constexpr (sizeof(T) * N == 16) {
    uint4 bits = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(source), "r"(int(wanted)));
    return bit_cast<Pack<T, N>>(bits);
  } else {
    return wanted ? load<N>(source) : Pack<T, N>{};
  }
}

// N values of a row at any alignment, from `first`, a multiple of N. Those past its `size` are `missing`.
template <int N, class T>
__device__ Pack<T, N> load_within(const T* row, int first, int size, float missing) {
  if (first + N <= size && reinterpret_cast<uintptr_t>(row) % sizeof(Pack<T, N>) == 0) return load<N>(row + first);
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = first + i < size ? row[first + i] : T(missing);
  return pack;
}

// Makes the compiler widen a pack again at its next use, where it would hold twice the registers to save that.
template <class T, int N>
__device__ void keep_narrow(Pack<T, N>& pack) {
  if constexpr (sizeof(T) == 2 && N == 8) {
    uint4 bits = bit_cast<uint4>(pack);
    asm volatile("" : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w));
    pack = bit_cast<Pack<T, N>>(bits);
  }
}

template <class T, int N>
__device__ void store(T* target, const Pack<T, N>& pack) {
  *reinterpret_cast<Bits<sizeof(T) * N>*>(target) = bit_cast<Bits<sizeof(T) * N>>(pack);
}

template <class T, int N>
__device__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> wide;
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
    const auto pairs = bit_cast<Pack<uint32_t, N / 2>>(pack);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      wide[2 * i] = __uint_as_float(pairs[i] << 16);
      wide[2 * i + 1] = __uint_as_float(pairs[i] & 0xffff0000u);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) wide[i] = float(pack[i]);
  }
  return wide;
}

// Two values rounded to a half type by one instruction, the first in the low bits.
template <class T>
__device__ uint32_t narrow_pair(float low, float high) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <class T, int N>
__device__ Pack<T, N> narrow(const Floats<N>& wide) {
  if constexpr (sizeof(T) == 2 && N % 2 == 0) {
    Pack<uint32_t, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair<T>(wide[2 * i], wide[2 * i + 1]);
    return bit_cast<Pack<T, N>>(pairs);
  } else {
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = T(wide[i]);
    return pack;
  }
}

// The rest serves operands typed at run time, which saves a kernel for each mix of dtypes. The branches fold away
// where a kernel overwrites the dtype with a constant.

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                           : std::is_same_v<T, __half> ? DType::kFloat16
                                                       : DType::kBFloat16;

template <int N>
__device__ Floats<N> load_floats(Array array, int64_t index) {
  if (array.dtype == DType::kBFloat16) return widen(load<N>(static_cast<const __nv_bfloat16*>(array.data) + index));
  if (array.dtype == DType::kFloat16) return widen(load<N>(static_cast<const __half*>(array.data) + index));
  return load<N>(static_cast<const float*>(array.data) + index);
}

template <int N>
__device__ void store_floats(Array array, int64_t index, const Floats<N>& wide) {
  if (array.dtype == DType::kBFloat16) {
    store(static_cast<__nv_bfloat16*>(array.data) + index, narrow<__nv_bfloat16>(wide));
  } else if (array.dtype == DType::kFloat16) {
    store(static_cast<__half*>(array.data) + index, narrow<__half>(wide));
  } else {
    store(static_cast<float*>(array.data) + index, wide);
  }
}

template <int N>
__device__ Floats<N> round_to(DType dtype, const Floats<N>& wide) {
  if (dtype == DType::kBFloat16) return widen(narrow<__nv_bfloat16>(wide));
  if (dtype == DType::kFloat16) return widen(narrow<__half>(wide));
  return wide;
}

}  // namespace fastpatch
