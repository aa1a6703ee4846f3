// How a warp reads weights. Lane 4g + t takes both rows of pair g, and of each the t-th 16 bytes of every step.
//
// A reader is aimed at a tile, fetches a run of steps from the lane's `first` input on, and unpacks each step into
// parts of 16 bytes of x's type.
#pragma once

#include "kernels/linear/matvec_epilogue.cuh"
#include "kernels/linear/matvec_memory.cuh"

namespace fastpatch {

constexpr int kSteps = 4;  // in flight, each with a load from both rows of a pair

// Rows of [outputs, inputs] with `kBits` to a weight, as they are.
template <class X, int kBits = 8 * sizeof(X)>
struct RowReader {
  using T = X;
  static constexpr int kLaneInputs = 128 / kBits, kStep = 4 * kLaneInputs;
  static constexpr int kTableBytes = 0;
  static constexpr bool kHasOutputScales = false;

  Words fetched[kSteps][2] = {};  // past the end of a row they keep older weights, where x is zero
  const char* rows[2];

  // Fills kTableBytes of shared memory, which are read only after a wait for copies and a barrier.
  __device__ void prepare(const MatvecParams&, Shared, int) {}
  // Around each run's steps: for what they share.
  __device__ void fetch_run(const MatvecParams&, int) {}
  __device__ void unpack_run(const MatvecParams&, int) {}

  // A tile's spare outputs repeat the layer's last.
  __device__ void aim(const MatvecParams& p, const OutputPair& pair) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[pair.sides[side].layer];
      const unsigned output = min(pair.sides[side].output, layer.outputs - 1), bytes = unsigned(p.inputs) / 8 * kBits;
      rows[side] = static_cast<const char*>(layer.weight.data) + uint64_t(output) * bytes;
    }
  }

  __device__ void fetch(const MatvecParams& p, int step, int first) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const char* source = rows[side] + unsigned(first) * kBits / 8 + step * 64;
      load_weights(fetched[step][side], first < p.inputs - step * kStep, source);
    }
  }

  __device__ Words unpack(int step, int side, int) const { return fetched[step][side]; }
};

// [inputs, outputs]. A pair's outputs are neighbours, so one load has both, for one input.
template <class T>
struct ColumnReader : RowReader<T> {
  using Base = RowReader<T>;
  using Pair = Bits<2 * sizeof(T)>;

  Pair pairs[kSteps][Base::kLaneInputs] = {};
  const Pair* column;
  unsigned pitch;

  __device__ void aim(const MatvecParams& p, const OutputPair& pair) {
    const TileOutput at = pair.sides[0];
    const MatvecLayer& layer = p.layers[at.layer];
    column = static_cast<const Pair*>(layer.weight.data) + min(at.output, layer.outputs - 1) / 2;
    pitch = layer.weight.pitch / 2;
  }

  __device__ void fetch(const MatvecParams& p, int step, int first) {
    first += step * Base::kStep;
    if (first >= p.inputs) return;
#pragma unroll
    for (int i = 0; i < Base::kLaneInputs; ++i) pairs[step][i] = column[unsigned(first + i) * pitch];
  }

  __device__ Words unpack(int step, int side, int) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 2) {
        words[i] = __byte_perm(pairs[step][2 * i], pairs[step][2 * i + 1], side ? 0x7632 : 0x5410);
      } else {
        words[i] = side ? pairs[step][i].y : pairs[step][i].x;
      }
    }
    return words;
  }
};

// A word for each value of a byte, in shared memory. Every lane has a copy in its own bank, so lookups never conflict.
struct ByteTable {
  static constexpr uint32_t kPitch = 4 * kWarpSize, kBytes = 256 * kPitch;

  Shared own;  // the lane's first word

  template <class Entry>
  __device__ void fill(Shared shared, int threads, Entry entry) {
    own = shared + threadIdx.x % kWarpSize * 4;
#pragma unroll 2
    for (int offset = threadIdx.x * 16; offset < kBytes; offset += threads * 16) {
      const uint32_t word = entry(offset / kPitch);
      (shared + offset).write(Words{word, word, word, word});
    }
  }

  // One dot product picks the byte, scales it and adds the lane's place.
  __device__ uint32_t operator()(uint32_t bytes, int index) const {
    return Shared{__dp4a(bytes, kPitch << 8 * index, own.address)}.as<uint32_t>();
  }
};

// Every int8 and e4m3 value is exact in both half types. The epilogue applies the scale.
template <class T>
struct EightBitReader : RowReader<T, 8> {
  static constexpr int kTableBytes = ByteTable::kBytes;
  static constexpr bool kHasOutputScales = true;

  ByteTable table;

  static __device__ float from_e4m3(uint32_t byte) {
    const uint32_t magnitude = byte & 0x7f;
    return __uint_as_float(magnitude == 0x7f ? 0x7fffffff : byte >> 7 << 31 | magnitude << 20) * 0x1p120f;
  }

  __device__ void prepare(const MatvecParams& p, Shared shared, int threads) {
    table.fill(shared, threads, [&](uint32_t byte) {
      return narrow_pair<T>(p.format == WeightFormat::kInt8 ? float(int8_t(byte)) : from_e4m3(byte), 0.f);
    });
  }

  __device__ Words unpack(int step, int side, int part) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t bytes = this->fetched[step][side][2 * part + i / 2];
      words[i] = __byte_perm(table(bytes, i % 2 * 2), table(bytes, i % 2 * 2 + 1), 0x5410);
    }
    return words;
  }
};

// A lane's 32 weights of a step share a scale. As in bitsandbytes' own kernel, it meets the code's value in x's type.
template <class T>
struct FourBitReader : RowReader<T, 4> {
  using Base = RowReader<T, 4>;
  using TwoHalves = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr int kNestedPitch = 256 + 4;  // a layer's code, then its offset
  static constexpr int kTableBytes = ByteTable::kBytes + kMostMatvecLayers * kNestedPitch * sizeof(float);
  static_assert(kSteps == 4);

  // The scales of two neighbouring steps, as they are stored.
  struct StoredScales {
    float scales[2];
    uint32_t indices[2];
  };

  ByteTable table;
  Shared nested_codes;
  int layers[2], first_groups[2];
  StoredScales stored[2];
  uint32_t scales[2][kSteps / 2];

  __device__ void prepare(const MatvecParams& p, Shared shared, int threads) {
    nested_codes = shared + ByteTable::kBytes;
    if (p.layers[0].weight.nested_indices) {
#pragma unroll 1
      for (int i = threadIdx.x; i < kMostMatvecLayers * 64 && p.layers[i / 64].outputs; i += threads) {
        const MatvecWeight& weight = p.layers[i / 64].weight;
        float* code = &nested_codes.as<float>() + i / 64 * kNestedPitch;
        copy_async(code + i % 64 * 4, weight.nested_code + i % 64 * 4, true);
        if (i % 64 == 0) copy_word_async(code + 256, weight.nested_offset);
      }
    }
    table.fill(shared, threads, [&](uint32_t byte) { return narrow_pair<T>(p.code[byte >> 4], p.code[byte & 15]); });
  }

  __device__ void aim(const MatvecParams& p, const OutputPair& pair) {
    Base::aim(p, pair);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[layers[side] = pair.sides[side].layer];
      first_groups[side] = layer.weight.skipped + min(pair.sides[side].output, layer.outputs - 1) * (p.inputs >> 5);
    }
  }

  // Blocks of 64 or more span two lanes, so the even one fetches for the first two steps and the odd one for the rest.
  __device__ void fetch_run(const MatvecParams& p, int first) {
#pragma unroll
    for (int side = 0; side < 2; ++side) stored[side] = fetch_scales(p, side, first, threadIdx.x % 2);
  }

  __device__ void unpack_run(const MatvecParams& p, int first) {
    const bool is_odd = threadIdx.x % 2;
    uint32_t own[2], other[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      own[side] = unpack_scales(p, side, stored[side]), other[side] = from_lane_xor(own[side], 1);
    }
    if (p.block_shift == 0) {
#pragma unroll
      for (int side = 0; side < 2; ++side) other[side] = unpack_scales(p, side, fetch_scales(p, side, first, !is_odd));
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      scales[side][0] = is_odd ? other[side] : own[side], scales[side][1] = is_odd ? own[side] : other[side];
    }
  }

  __device__ Words unpack(int step, int side, int part) const {
    const auto scale = bit_cast<TwoHalves>(__byte_perm(scales[side][step / 2], 0, step % 2 ? 0x3232 : 0x1010));
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = bit_cast<uint32_t>(__hmul2(bit_cast<TwoHalves>(table(this->fetched[step][side][part], i)), scale));
    }
    return words;
  }

 private:
  // Past the row's end it repeats the last scale, where x is zero.
  __device__ StoredScales fetch_scales(const MatvecParams& p, int side, int first, int half) const {
    const MatvecWeight& weight = p.layers[layers[side]].weight;
    const bool is_nested = p.layers[0].weight.nested_indices;
    StoredScales found;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned input = min(first + (2 * half + i) * Base::kStep, p.inputs - 1);
      const unsigned block = (first_groups[side] + input / 32) >> p.block_shift;
      found.scales[i] = static_cast<const float*>(weight.scales.data)[block >> (is_nested ? 8 : 0)];
      found.indices[i] = is_nested ? weight.nested_indices[block] : 0;
    }
    return found;
  }

  __device__ uint32_t unpack_scales(const MatvecParams& p, int side, StoredScales found) const {
    if (p.layers[0].weight.nested_indices) {
      const float* code = &nested_codes.as<float>() + layers[side] * kNestedPitch;
#pragma unroll
      for (int i = 0; i < 2; ++i) found.scales[i] = code[found.indices[i]] * found.scales[i] + code[256];
    }
    return narrow_pair<T>(found.scales[0], found.scales[1]);
  }
};

}  // namespace fastpatch
