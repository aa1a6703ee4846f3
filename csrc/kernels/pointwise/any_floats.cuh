// A thread's share of an array whose float type is known only at run time.
#pragma once

#include "common/pack.cuh"

namespace fastpatch {

constexpr int kShareStep = 8;  // the values of one slot
using ShareSlot = Floats<kShareStep>;

// Slot i gets the values from first + at[i] on, or zeros if at[i] is negative. All loads start before any is used.
template <int kSlots>
__device__ void load_share(ShareSlot (&share)[kSlots], Array array, int64_t first, const int (&at)[kSlots]) {
  if (array.dtype == DType::kFloat32) {
    const float* start = static_cast<const float*>(array.data) + first;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const Pack<Floats<4>, 2> halves = {load_if<4>(at[i] >= 0, start + at[i]),
                                         load_if<4>(at[i] >= 0, start + at[i] + 4)};
      share[i] = bit_cast<ShareSlot>(halves);
    }
    return;
  }
  const __half* start = static_cast<const __half*>(array.data) + first;
  Pack<__half, kShareStep> bits[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) bits[i] = load_if<kShareStep>(at[i] >= 0, start + at[i]);
  if (array.dtype == DType::kFloat16) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) share[i] = widen(bits[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) share[i] = widen(bit_cast<Pack<__nv_bfloat16, kShareStep>>(bits[i]));
  }
}

template <int kSlots>
__device__ void store_share(const ShareSlot (&share)[kSlots], Array array, int64_t first, const int (&at)[kSlots]) {
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    if (at[i] >= 0) store_floats(array, first + at[i], share[i]);
  }
}

// Over the slots that are in use: the sum of the values, or that of the squares of (value - shift).
template <bool kSquares, int kSlots>
__device__ float sum_of_share(const ShareSlot (&share)[kSlots], const int (&at)[kSlots], float shift = 0.f) {
  float total = 0.f;
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const ShareSlot shifted = kSquares ? share[i] + -shift : share[i];
    if (at[i] >= 0) add_elements(total, kSquares ? shifted * shifted : shifted);
  }
  return total;
}

}  // namespace fastpatch
