// One instruction each. __expf and __fdividef spend three more on subnormal numbers, which these flush to zero.
#pragma once

namespace fastpatch {

constexpr float kLog2E = 1.4426950408889634f;

inline __device__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline __device__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace fastpatch
