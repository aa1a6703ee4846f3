// Turns the bytes of any packed weight into pairs of a half type: a table gives the elements, and one fused
// multiply-add applies the block's scale and zero point.
#pragma once

#include "kernels/linear/matvec_memory.cuh"
#include "kernels/linear/weights.h"

namespace fastpatch {

// Tables hold 8-bit elements divided by this, and scales make up for it, which keeps them clear of fp16's subnormals.
template <int kBits>
constexpr float kElementUnit = kBits == 8 ? 256.f : 1.f;

inline __device__ float eight_bit_value(WeightFormat format, uint32_t byte) {
  if (format != WeightFormat::kE4m3) return int8_t(format == WeightFormat::kOffset ? byte ^ 128 : byte);
  const uint32_t magnitude = byte & 0x7f;
  return __uint_as_float(magnitude == 0x7f ? 0x7fffffff : byte >> 7 << 31 | magnitude << 20) * 0x1p120f;
}

// A word for each value of a byte, in shared memory. Every lane has a copy in its own bank, so lookups never conflict.
template <class T, int kBits>
struct ByteTable {
  static constexpr uint32_t kPitch = 4 * kWarpSize, kBytes = 256 * kPitch;

  Shared own;  // the lane's first word

  // For a block's first `threads`. A barrier must follow.
  __device__ void fill(const Element& element, Shared shared, int threads) {
    own = shared + threadIdx.x % kWarpSize * 4;
    const int first = element.format == WeightFormat::kHighFirst ? 4 : 0;
#pragma unroll 2
    for (int offset = threadIdx.x * 16; offset < kBytes; offset += threads * 16) {
      const uint32_t byte = offset / kPitch;
      const uint32_t word =
          kBits == 8 ? narrow_pair<T>(eight_bit_value(element.format, byte) / kElementUnit<8>, 0.f)
                     : narrow_pair<T>(element.code[byte >> first & 15], element.code[byte >> (4 - first) & 15]);
      (shared + offset).write(Words{word, word, word, word});
    }
  }

  static __device__ uint32_t selector(int byte) { return kPitch << 8 * byte; }

  // The two elements from one byte of a word on. One dot product picks a byte, scales it and adds the lane's place.
  __device__ uint32_t selected_pair(uint32_t bytes, uint32_t selector) const {
    const auto entry = [&](uint32_t selector) { return Shared{__dp4a(bytes, selector, own.address)}.as<uint32_t>(); };
    return kBits == 4 ? entry(selector) : __byte_perm(entry(selector), entry(selector << 8), 0x5410);
  }
  __device__ uint32_t pair_at(uint32_t bytes, int byte) const { return selected_pair(bytes, selector(byte)); }
};

// `scaling` is one that LaneScales has unpacked.
template <class T>
__device__ uint32_t scaled_pair(uint32_t elements, uint32_t scaling) {
  if constexpr (std::is_same_v<T, __half>) {
    const auto both = bit_cast<__half2>(scaling);
    return bit_cast<uint32_t>(__hfma2(bit_cast<__half2>(elements), __low2half2(both), __high2half2(both)));
  } else {
    const auto both = bit_cast<__nv_bfloat162>(scaling);
#if __CUDA_ARCH__ >= 800
    elements =
        bit_cast<uint32_t>(__hfma2(bit_cast<__nv_bfloat162>(elements), __low2bfloat162(both), __high2bfloat162(both)));
#endif
    return elements;
  }
}

// A block's scale as it is stored. Nothing is computed from it at first, so that its loads can be long in flight.
struct StoredScale {
  uint32_t number, extra;  // `extra` is the scale's byte, or a word of zero points
};

// Where a kernel reads the code and the offset of nested scales: where they lie, or from a copy with the offset last.
struct NestedCode {
  const float *code, *offset;

  static __device__ NestedCode of(const PackedWeight& w) { return {w.nested_code, w.nested_offset}; }
  __device__ float value(uint32_t byte) const { return code[byte]; }
  __device__ float addend() const { return *offset; }
};

struct SharedNestedCode {
  Shared code;

  __device__ float value(uint32_t byte) const { return (code + 4 * byte).as<float>(); }
  __device__ float addend() const { return value(256); }
};

struct NestedScale {};
struct PowerScale {};
struct AnyScale {};

// Calls `visit` with a tag for the way in which this weight's scales are stored. A loop over several scales belongs
// inside it, so that they share its branches.
#pragma nv_exec_check_disable
template <class Known = AnyScale, class Visitor>
__host__ __device__ auto with_scale_type(const PackedWeight& w, Visitor visit) {
  if constexpr (std::is_same_v<Known, AnyScale>) {
    if (w.scale_format == ScaleFormat::kNested) return visit(NestedScale{});
    if (w.scale_format == ScaleFormat::kPower) return visit(PowerScale{});
    return w.scales.dtype == DType::kFloat32 ? visit(uint32_t{}) : visit(uint16_t{});
  } else {
    return visit(Known{});
  }
}

// Finds the scales of one output. `Type` is the tag from with_scale_type().
struct ScaleRow {
  unsigned first, offset;  // its first block, and the inputs of that block which earlier outputs have
  unsigned row;

  __device__ void aim(const PackedWeight& w, unsigned output) {
    row = output + w.skipped;
    const uint64_t before = uint64_t(row) * unsigned(w.pitch);
    first = w.block_height > 1 ? row / w.block_height * w.pitch : before >> (w.block_height ? 0 : w.width_shift);
    offset = w.block_height ? 0 : unsigned(before) & ((1u << w.width_shift) - 1);
  }

  __device__ void prefetch(const PackedWeight& w, unsigned input) const {
    const unsigned block = first + ((offset + input) >> w.width_shift);
    const char* floats = static_cast<const char*>(w.scales.data) + uint64_t(block) * size_of(w.scales.dtype);
    prefetch_line(w.scale_bytes ? static_cast<const void*>(w.scale_bytes + block) : floats);
  }

  template <class Type>
  __device__ void fetch(Type, const PackedWeight& w, StoredScale& found, unsigned input) const {
    const unsigned block = first + ((offset + input) >> w.width_shift);
    if constexpr (std::is_integral_v<Type>) {
      found.number = static_cast<const Type*>(w.scales.data)[block];
    } else {
      found.extra = w.scale_bytes[block];
      if (std::is_same_v<Type, NestedScale>) found.number = static_cast<const uint32_t*>(w.scales.data)[block >> 8];
    }
  }

  // Only for a weight that has zero points.
  __device__ void fetch_zero(const PackedWeight& w, StoredScale& found, unsigned input) const {
    found.extra = w.zeros[row / 8 * w.zero_pitch + (input >> w.width_shift) * w.zero_stride];
  }

  __device__ float zero(StoredScale found) const { return int(found.extra >> row % 8 * 4 & 15) - 8; }

  template <class Type, class Code>
  static __device__ float scale(Type, const PackedWeight& w, StoredScale found, Code nested) {
    float scale = __uint_as_float(found.number);
    if constexpr (std::is_same_v<Type, NestedScale>) {
      scale = __fmul_rn(nested.value(found.extra), scale) + nested.addend();  // as bitsandbytes rounds
    } else if constexpr (std::is_same_v<Type, PowerScale>) {
      scale = __uint_as_float(found.extra == 255 ? 0x7fffffff : max(found.extra << 23, 1u << 22));
    } else if constexpr (std::is_same_v<Type, uint16_t>) {
      const bool is_half = w.scales.dtype == DType::kFloat16;
      scale = is_half ? __half2float(__ushort_as_half(found.number)) : __uint_as_float(found.number << 16);
    }
    return scale * w.factor;
  }

  // It waits for its loads.
  __device__ float scale_at(const PackedWeight& w, unsigned input) const {
    float found;
    with_scale_type(w, [&](auto type) {
      StoredScale stored = {};
      fetch(type, w, stored, input);
      found = scale(type, w, stored, NestedCode::of(w));
    });
    return found;
  }

  // What a sum over weights from scaled_pair() must still be multiplied by.
  __device__ float output_scale(const PackedWeight& w) const {
    return w.width_shift == PackedWeight::kWholeRow ? scale_at(w, 0) : 1.f;
  }
};

// A lane's scales for kCount blocks of each of two outputs, its sides. `weight_of(side)` gives their weights, which are
// of one kind. A whole row's scale is left for output_scale(), which applies it in fp32.
template <class T, int kBits, int kCount, class Type = AnyScale>
struct LaneScales {
  static constexpr bool kMayHaveZeros = kBits == 4 && (std::is_integral_v<Type> || std::is_same_v<Type, AnyScale>);

  ScaleRow rows[2];
  StoredScale stored[2][kCount];

  // `input_of(i)` is an input in block i.
  template <class WeightOf, class InputOf>
  __device__ void fetch(const PackedWeight& kind, WeightOf weight_of, InputOf input_of) {
    if (kMayHaveZeros && kind.zeros) {
      for_each([&](int side, int i) { rows[side].fetch_zero(weight_of(side), stored[side][i], input_of(i)); });
    }
    with_scale_type<Type>(kind, [&](auto type) {
      for_each([&](int side, int i) { rows[side].fetch(type, weight_of(side), stored[side][i], input_of(i)); });
    });
  }

  // Gives a factor and an addend in T for each, as scaled_pair() takes them.
  template <class WeightOf, class CodeOf>
  __device__ void unpack(uint32_t (&scalings)[2][kCount], const PackedWeight& kind, WeightOf weight_of,
                         CodeOf code_of) const {
    float factors[2][kCount];
    with_scale_type<Type>(kind, [&](auto type) {
      for_each([&](int side, int i) {
        const float scale = ScaleRow::scale(type, weight_of(side), stored[side][i], code_of(side));
        factors[side][i] = kind.width_shift == PackedWeight::kWholeRow ? 1.f : scale;
      });
    });
    if (kMayHaveZeros && kind.zeros) {
      for_each([&](int side, int i) {
        scalings[side][i] = narrow_pair<T>(factors[side][i], -rows[side].zero(stored[side][i]) * factors[side][i]);
      });
    } else {
      for_each(
          [&](int side, int i) { scalings[side][i] = narrow_pair<T>(factors[side][i] * kElementUnit<kBits>, 0.f); });
    }
  }

 private:
  template <class Visitor>
  static __device__ void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) visit(i / kCount, i % kCount);
  }
};

}  // namespace fastpatch
