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

// Packed weights of 4 or 8 bits. A lane's weights of a step share a scale.
template <class T, int kBits, class ScaleType>
struct PackedReader : RowReader<T, kBits> {
  using Base = RowReader<T, kBits>;
  using Table = ByteTable<T, kBits>;
  static constexpr bool kIsNested = std::is_same_v<ScaleType, NestedScale>;
  static constexpr int kNestedPitch = 256 + 4;  // a layer's code, then its offset
  static constexpr int kTableBytes = Table::kBytes + (kIsNested ? kMostMatvecLayers * kNestedPitch * 4 : 0);
  static constexpr bool kHasOutputScales = true;
  static_assert(kSteps == 4);

  Table table;
  Shared nested_codes;
  int layers[2];
  LaneScales<T, kBits, 2, ScaleType> scales;  // of two neighbouring steps
  uint32_t scalings[2][kSteps];

  __device__ void prepare(const MatvecParams& p, Shared shared, int threads) {
    nested_codes = shared + Table::kBytes;
    if constexpr (kIsNested) {
#pragma unroll 1
      for (int i = threadIdx.x; i < kMostMatvecLayers * 64 && p.layers[i / 64].outputs; i += threads) {
        const PackedWeight& weight = p.layers[i / 64].weight;
        float* code = &nested_codes.as<float>() + i / 64 * kNestedPitch;
        copy_async(code + i % 64 * 4, weight.nested_code + i % 64 * 4, true);
        if (i % 64 == 0) copy_word_async(code + 256, weight.nested_offset);
      }
    }
    table.fill(p.element, shared, threads);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) scalings[i % 2][i / 2] = narrow_pair<T>(kElementUnit<kBits>, 0.f);
  }

  __device__ void aim(const MatvecParams& p, const OutputPair& pair) {
    Base::aim(p, pair);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[layers[side] = pair.sides[side].layer];
      scales.rows[side].aim(layer.weight, min(pair.sides[side].output, layer.outputs - 1));
    }
  }

  // Where a block spans two lanes, the even one fetches for the first two steps and the odd one for the rest.
  __device__ void fetch_run(const MatvecParams& p, int first) {
    if (has_block_scales(p)) fetch_scales(p, first, threadIdx.x % 2);
  }

  __device__ void unpack_run(const MatvecParams& p, int first) {
    if (!has_block_scales(p)) return;
    const bool is_odd = threadIdx.x % 2;
    uint32_t own[2][2], other[2][2];
    unpack_scales(p, own);
    if (kBits == 8 || p.layers[0].weight.has_wide_blocks()) {
#pragma unroll
      for (int i = 0; i < 4; ++i) other[i / 2][i % 2] = from_lane_xor(own[i / 2][i % 2], 1);
    } else {
      fetch_scales(p, first, !is_odd), unpack_scales(p, other);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int side = i / 2, step = i % 2;
      scalings[side][step] = is_odd ? other[side][step] : own[side][step];
      scalings[side][step + 2] = is_odd ? own[side][step] : other[side][step];
    }
  }

  __device__ Words unpack(int step, int side, int part) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int byte = part * kBits + i * kBits / 4;
      words[i] = scaled_pair<T>(table.pair_at(this->fetched[step][side][byte / 4], byte % 4), scalings[side][step]);
    }
    return words;
  }

 private:
  static __device__ bool has_block_scales(const MatvecParams& p) {
    return kBits == 4 || p.layers[0].weight.width_shift != PackedWeight::kWholeRow;
  }

  // Past the row's end it repeats the last scale, where x is zero.
  __device__ void fetch_scales(const MatvecParams& p, int first, int half) {
    const auto input_of = [&](int step) { return min(first + (2 * half + step) * Base::kStep, p.inputs - 1); };
    scales.fetch(p.layers[0].weight, weight_of(p), input_of);
  }

  __device__ void unpack_scales(const MatvecParams& p, uint32_t (&pairs)[2][2]) const {
    const auto code_of = [&](int side) { return SharedNestedCode{nested_codes + layers[side] * kNestedPitch * 4}; };
    scales.unpack(pairs, p.layers[0].weight, weight_of(p), code_of);
  }

  __device__ auto weight_of(const MatvecParams& p) const {
    return [&](int side) -> const PackedWeight& { return p.layers[layers[side]].weight; };
  }
};

}  // namespace fastpatch
