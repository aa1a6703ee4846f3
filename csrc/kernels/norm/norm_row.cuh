// What the forward and backward norm kernels share: how a row is spread over threads.
#pragma once

#include "common/activation.cuh"
#include "common/group.cuh"
#include "kernels/norm/norm.h"

namespace fastpatch {

// Rows of up to 32 KB stay in registers. Wider or unaligned ones are streamed: read once for each pass.
constexpr int kMaxPacks = 4, kStreamed = 0;
constexpr int kMinNormBlock = 128, kMaxNormBlock = 512;
constexpr float kHalfMax = 65504.f;

struct RowShape {
  int packs;  // for each thread
  int group_size;

  int block_size() const { return std::max(group_size, kMinNormBlock); }
  int rows_per_block() const { return block_size() / group_size; }
};

// Gives each thread about `wanted_packs`. A group wider than a warp is made a whole block.
inline RowShape row_shape(int64_t width, DType dtype, int wanted_packs) {
  const int64_t packs = ceil_div(width * size_of(dtype), 16);
  int group_size = power_of_two_for(ceil_div(packs, wanted_packs), kMaxNormBlock);
  if (group_size > kWarpSize) group_size = std::max(group_size, kMinNormBlock);
  return {power_of_two_for(ceil_div(packs, group_size), kMaxPacks), group_size};
}

inline bool fits_in_registers(const NormInputs& in) {
  return in.width * size_of(in.x.dtype) <= kMaxNormBlock * kMaxPacks * 16 &&
         is_vectorizable(in.x, in.x_stride, in.width) && is_vectorizable(in.other, in.other_stride) &&
         is_vectorizable(in.weight) && is_vectorizable(in.bias);
}

// The usual call has one dtype throughout and no clamp. Its kernels are spared every branch on those.
inline bool is_uniform(const NormInputs& in, Array flowing) {
  const auto matches = [&](Array array) { return !array || array.dtype == in.x.dtype; };
  return matches(in.weight) && matches(in.bias) && matches(flowing) && !in.clamp;
}

// What a kernel knows at compile time. A general one takes any dtypes, and any fusion if it is not centred.
template <class Element, int kPacksEach, bool kIsCentered, bool kIsUniform, NormFusion kKnownFusion = NormFusion::kNone>
struct NormKind {
  using T = Element;
  static constexpr int kPacks = kPacksEach;
  static constexpr bool kCentered = kIsCentered, kUniform = kIsUniform;
  static constexpr bool kGated = kKnownFusion == NormFusion::kGateBefore || kKnownFusion == NormFusion::kGateAfter;

  template <int kOtherPacks>
  using WithPacks = NormKind<T, kOtherPacks, kCentered, kUniform, kKnownFusion>;

  static __device__ void assume(NormInputs& in, Array& flowing) {
    if (kUniform) in.fusion = kKnownFusion;
    if (kCentered && !kUniform) in.fusion = in.other ? kKnownFusion : NormFusion::kNone;
    if constexpr (kUniform) in.weight.dtype = in.bias.dtype = flowing.dtype = kDTypeOf<T>, in.clamp = false;
  }
};

// Calls visit(NormKind). To save build time, mixed dtypes share the kernels with the most packs.
template <NormFusion kCenteredFusion, NormFusion... kFusions, class Visitor>
cudaError_t dispatch_norm(const NormInputs& in, int packs, bool uniform, Visitor visit) {
  return dispatch_float(in.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (!uniform || packs == kStreamed) {
      return dispatch_value<kStreamed, kMaxPacks>(packs == kStreamed ? kStreamed : kMaxPacks, [&](auto count) {
        constexpr int kPacks = decltype(count)::value;
        return in.center ? visit(NormKind<T, kPacks, true, false, kCenteredFusion>{})
                         : visit(NormKind<T, kPacks, false, false>{});
      });
    }
    return dispatch_value<1, 2, kMaxPacks>(packs, [&](auto count) {
      constexpr int kPacks = decltype(count)::value;
      if (in.center && in.other) return visit(NormKind<T, kPacks, true, true, kCenteredFusion>{});
      if (in.center) return visit(NormKind<T, kPacks, true, true>{});
      return dispatch_value<NormFusion::kNone, kFusions...>(
          in.fusion, [&](auto fusion) { return visit(NormKind<T, kPacks, false, true, decltype(fusion)::value>{}); });
    });
  });
}

// One thread's share of a row.
template <class T, int kPacks>
struct RowSlice {
  static constexpr bool kResident = kPacks != kStreamed;
  static constexpr int N = kResident ? kPackSize<T> : 1;
  static constexpr int kSlots = kResident ? kPacks : 1;
  using Column = std::conditional_t<kResident, int, int64_t>;

  Column first, step, end;

  __device__ RowSlice(Group<> group, int64_t width) : first(group.rank() * N), step(group.size * N), end(width) {}

  // Starts loading the whole share.
  __device__ void fetch(Pack<T, N> (&packs)[kSlots], const void* row, bool present = true) const {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Column column = first + slot * step;
      packs[slot] = load_if<N>(present && column < end, static_cast<const T*>(row) + column);
    }
  }

  // Calls visit(register slot, column) for each pack.
  template <class Visitor>
  __device__ void for_each(Visitor visit) const {
    if constexpr (kResident) {
#pragma unroll
      for (int slot = 0; slot < kPacks; ++slot) {
        if (first + slot * step < end) visit(slot, first + slot * step);
      }
    } else {
#pragma unroll 2
      for (Column column = first; column < end; column += step) visit(0, column);
    }
  }
};

// Without a weight the caller passes an offset of one.
template <int N>
__device__ Floats<N> load_scale(const NormInputs& in, int64_t column) {
  return (in.weight ? load_floats<N>(in.weight, column) : Floats<N>{}) + in.weight_offset;
}

template <int N>
__device__ Activated<N> open_gate(const NormInputs& in, const Floats<N>& gate) {
  const Activated<N> s = activate<Activation::kSigmoid>(gate);
  return in.gate == Activation::kSilu ? Activated<N>{gate * s.value, gate * s.slope + s.value} : s;
}

}  // namespace fastpatch
