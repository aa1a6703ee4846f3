// Activation functions and their derivatives, in fp32.
#pragma once

#include "common/activation.h"
#include "common/fast_math.cuh"
#include "common/pack.cuh"

namespace fastpatch {

struct ValueAndSlope {
  float value, slope;
};

inline __device__ float sigmoid(float x) { return fast_reciprocal(1.f + fast_exp2(-kLog2E * x)); }

// The slope is dead code wherever only the value is used. `kHalfPrecision` allows an error near 1e-7.
template <Activation kActivation, bool kHalfPrecision>
__device__ ValueAndSlope activate(float x) {
  if constexpr (kActivation == Activation::kSilu) {
    const float s = sigmoid(x);
    return {x * s, s * (1.f + x * (1.f - s))};
  } else if constexpr (kActivation == Activation::kSigmoid) {
    const float s = sigmoid(x);
    return {s, s * (1.f - s)};
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
    constexpr float kLinear = 1.5957691216057308f, kCubic = kLinear * 0.044715f;
    const float s = sigmoid(x * (kLinear + kCubic * x * x));
    return {x * s, s + x * s * (1.f - s) * (kLinear + 3.f * kCubic * x * x)};
  } else if constexpr (kActivation == Activation::kGelu) {
    const float density = 0.3989422804014327f * fast_exp2(-0.5f * kLog2E * x * x);
    // Abramowitz and Stegun 26.2.17: erff would take longer than the memory access.
    const float t = fast_reciprocal(1.f + 0.2316419f * fabsf(x));
    const float tail =
        density * t *
        (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    const float cdf = !kHalfPrecision ? 0.5f + 0.5f * erff(x * 0.7071067811865476f) : x < 0.f ? tail : 1.f - tail;
    return {x * cdf, cdf + x * density};
  } else {
    return {x <= 0.f ? 0.f : x, x <= 0.f ? 0.f : 1.f};
  }
}

template <int N>
struct Activated {
  Floats<N> value, slope;
};

template <Activation kActivation, bool kHalfPrecision = false, int N>
__device__ Activated<N> activate(const Floats<N>& x) {
  Activated<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const ValueAndSlope point = activate<kActivation, kHalfPrecision>(x[i]);
    result.value[i] = point.value;
    result.slope[i] = point.slope;
  }
  return result;
}

// For a gate whose activation is chosen at run time.
template <bool kHalfPrecision, int N>
__device__ Activated<N> activate_as(Activation activation, const Floats<N>& x) {
  if (activation == Activation::kGelu) return activate<Activation::kGelu, kHalfPrecision>(x);
  if (activation == Activation::kGeluTanh) return activate<Activation::kGeluTanh>(x);
  return activation == Activation::kSilu ? activate<Activation::kSilu>(x) : activate<Activation::kRelu>(x);
}

}  // namespace fastpatch
