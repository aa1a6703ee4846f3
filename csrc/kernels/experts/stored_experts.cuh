// Applies the experts' gate, and unpacks their swizzled weights.
#pragma once

#include "common/activation.cuh"
#include "common/launch.cuh"
#include "kernels/experts/stored_experts.h"

namespace fastpatch {

// As in torch's clamp, NaN stays.
inline __device__ float gated(const ExpertGate& g, float gate, float up) {
  gate = gate > g.limit ? g.limit : gate;
  up = up < g.low ? g.low : up;
  const float activated = g.activation == Activation::kSilu   ? gate * sigmoid(g.sharpness * gate)
                          : g.activation == Activation::kRelu ? activate<Activation::kRelu, true>(gate).value
                          : g.activation == Activation::kGelu ? activate<Activation::kGelu, true>(gate).value
                                                              : activate<Activation::kGeluTanh, true>(gate).value;
  return (activated > g.activated_limit ? g.activated_limit : activated) * ((up > g.high ? g.high : up) + g.offset);
}

// A swizzled word keeps each element's bits where a mask makes it a bf16 value, 2^126 times too small. One product
// makes up for that and applies the scale. So that its factor fits bf16, the sums are left 2^32 times too small.
struct Swizzle {
  static constexpr float kOutputScale = 0x1p32f;

  // The byte of a band's first 64 inputs at which the words of lane 4g + t start. The next 64 are 128 bytes on.
  static __device__ int offset(int inputs, int g, int t) { return g / 2 * 2 * inputs + g % 2 * 64 + 16 * t; }

  // Of an e8m0 scale, in both halves. It is infinite for a scale above 2^33.
  static __device__ uint32_t factor(uint32_t scale) { return min(scale + 126 - 32, 255u) * 0x00800080; }

  // The first operand of one mma. The factors are those of its upper and its lower eight rows.
  static __device__ void unpack(uint32_t word, const uint32_t (&factors)[2], uint32_t (&a)[4]) {
    constexpr uint32_t kElement = 0x81c081c0;
    a[0] = word & kElement, a[1] = word << 3 & kElement, a[2] = word << 6 & kElement;
    a[3] = (word << 1 & 0x80008000) | (word >> 3 & 0x01800180) | (word >> 7 & 0x00400040);
#if __CUDA_ARCH__ >= 800
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = bit_cast<uint32_t>(__hmul2(bit_cast<__nv_bfloat162>(a[i]), bit_cast<__nv_bfloat162>(factors[i % 2])));
#endif
  }
};

// How a kernel reads weights.
enum class ExpertLayout { kRows, kColumns, kEightBit, kFourBit, kSwizzled };

// Calls visit(the type's tag, the layout as a constant). Only bf16 rows meet swizzled weights.
template <class Visitor>
cudaError_t dispatch_experts(DType dtype, const Element& element, Visitor visit) {
  using Layout = ExpertLayout;
  if (element.format == kSwizzled) {
    if (dtype != DType::kBFloat16) return cudaErrorInvalidValue;
    return visit(TypeTag<__nv_bfloat16>{}, std::integral_constant<Layout, Layout::kSwizzled>{});
  }
  const Layout plain = element.format == WeightFormat::kPlain ? Layout::kRows : Layout::kColumns;
  const Layout layout = element.bits() == 16 ? plain : element.bits() == 8 ? Layout::kEightBit : Layout::kFourBit;
  return dispatch_half(dtype, [&](auto tag) {
    return dispatch_value<Layout::kRows, Layout::kColumns, Layout::kEightBit, Layout::kFourBit>(
        layout, [&](auto chosen) { return visit(tag, chosen); });
  });
}

}  // namespace fastpatch
