// The operators that reductions and scans combine values with.
#pragma once

#include <limits>

#include "common/pack.cuh"

namespace fastpatch {

// Half types accumulate in fp32, integers in 64 bits.
template <class T>
using Accumulator = std::conditional_t<std::is_integral_v<T>, int64_t, float>;

struct Sum {
  template <class T>
  static __device__ T identity() {
    return T{};
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Max and Min keep NaN, as torch does.
struct Max {
  template <class T>
  static __device__ T identity() {
    using Limits = std::numeric_limits<T>;
    return Limits::has_infinity ? -Limits::infinity() : Limits::lowest();
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};

struct Min {
  template <class T>
  static __device__ T identity() {
    using Limits = std::numeric_limits<T>;
    return Limits::has_infinity ? Limits::infinity() : Limits::max();
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

struct BitAnd {
  template <class T>
  static __device__ T identity() {
    return ~T{};
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a & b;
  }
};

struct BitOr {
  template <class T>
  static __device__ T identity() {
    return T{};
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a | b;
  }
};

struct BitXor {
  template <class T>
  static __device__ T identity() {
    return T{};
  }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a ^ b;
  }
};

}  // namespace fastpatch
