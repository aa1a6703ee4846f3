// What follows a matrix-vector product. A tile has eight pairs of outputs that may need each other.
#pragma once

#include "common/activation.cuh"
#include "common/shuffle.cuh"
#include "kernels/linear/dequantize.cuh"

namespace fastpatch {

constexpr int kTilePairs = 8, kTileOutputs = 2 * kTilePairs;  // the rows of one mma

struct TileOutput {
  int layer, output;
};

// A pair is a gate and its up projection, the two features that RoPE turns together, or else any two outputs.
struct OutputPair {
  TileOutput sides[2];

  __device__ OutputPair(const MatvecParams& p, int tile, int column) {
    const bool gated = p.epilogue == Epilogue::kGate;
    int layer = 0;
#pragma unroll
    for (int i = 1; i < kMostMatvecLayers; ++i) layer += tile >= p.layers[i].first_tile;
    const int pair = (tile - p.layers[layer].first_tile) * kTilePairs + column;
    int output = gated ? pair : 2 * pair, distance = !gated;
    if (p.epilogue == Epilogue::kRotate && !p.interleaved) {
      distance = p.rotated >> 1, output = pair + unsigned(pair) / distance * distance;
    }
    sides[0] = {layer, output}, sides[1] = {layer + gated, output + distance};
  }
};

// A switch would become a jump table, whose load misses the cache.
template <bool kHalfPrecision = true>
__device__ float activated(Activation activation, float x) {
  if (activation <= Activation::kSigmoid) return sigmoid(x) * (activation == Activation::kSilu ? x : 1.f);
  if (activation == Activation::kGelu) return activate<Activation::kGelu, kHalfPrecision>(x).value;
  return activation == Activation::kRelu ? activate<Activation::kRelu, kHalfPrecision>(x).value
                                         : activate<Activation::kGeluTanh, kHalfPrecision>(x).value;
}

inline __device__ float load_float(Array array, int64_t index) { return load_floats<1>(array, index)[0]; }

// What LoRA adds to one output. `hidden` already has the scale.
inline __device__ float adapter_change(const MatvecAdapter& adapter, int output, int row) {
  constexpr int kBatch = 4;
  const float* hidden = adapter.hidden + row * adapter.rank;
  const int64_t first = int64_t(output) * adapter.rank;
  float change = 0.f;
  int done = 0;
  if (adapter.rank % 4 == 0 && adapter.up.dtype == DType::kFloat32) {
#pragma unroll 1
    for (; done < adapter.rank; done += 4 * kBatch) {
      Floats<4> left[kBatch], right[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int index = done + 4 * i;
        left[i] = load_if<4>(index < adapter.rank, static_cast<const float*>(adapter.up.data) + first + index);
        right[i] = load_if<4>(index < adapter.rank, hidden + index);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add_elements(change, left[i] * right[i]);
    }
  } else if (adapter.rank % 8 == 0) {
#pragma unroll 1
    for (; done < adapter.rank; done += 8) {
      const auto left = load_if<8>(true, static_cast<const __half*>(adapter.up.data) + first + done);
      const Floats<8> right = load<8>(hidden + done);
      const bool is_half = adapter.up.dtype == DType::kFloat16;
      add_elements(change, (is_half ? widen(left) : widen(bit_cast<Pack<__nv_bfloat16, 8>>(left))) * right);
    }
  }
#pragma unroll 1
  for (; done < adapter.rank; ++done) change += load_float(adapter.up, first + done) * hidden[done];
  return change;
}

// One output of one row. All that can be is done before its sum is known, since the next launch waits for the rest.
template <class T, bool kHasOutputScales>
class OutputEpilogue {
 public:
  // Needs no earlier kernel to have ended.
  __device__ void aim(const MatvecParams& p, TileOutput at, int row, bool exists) {
    const MatvecLayer& layer = p.layers[at.layer];
    exists = exists && at.output < layer.outputs;
    const auto place = [&](const MatvecOutput& matrix) {
      return exists && matrix.data ? static_cast<T*>(matrix.data) + row * matrix.stride + at.output : nullptr;
    };
    out = place(layer.out), adapted = place(layer.adapter.out), scaled = place(layer.scaled);
    result = place(layer.result), factor = layer.factor;
    if (!exists) return;
    if (layer.bias) bias = static_cast<const T*>(layer.bias)[at.output];
    if (kHasOutputScales && layer.weight.width_shift == PackedWeight::kWholeRow) {
      ScaleRow scales;
      scales.aim(layer.weight, at.output);
      scale = scales.output_scale(layer.weight);
    }
    if (p.epilogue == Epilogue::kAdd && result) {
      operand_source = static_cast<const T*>(p.residual) + int64_t(row) * layer.outputs + at.output;
    }
    if (p.epilogue == Epilogue::kRotate || layer.cache.data) {
      const int head = unsigned(at.output) / p.head_size, feature = at.output - head * p.head_size;
      if (p.epilogue == Epilogue::kRotate && feature < p.rotated) {
        operand_source = static_cast<const T*>(p.cos) + row * p.table_stride + feature;
        sine_source = static_cast<const T*>(p.sin) + row * p.table_stride + feature;
      }
      if (const HeadArray& heads = layer.cache; heads.data) {
        cache = static_cast<T*>(heads.data) + row * heads.batch_stride + head * heads.head_stride + feature;
      }
    }
  }

  __device__ void load(const MatvecParams& p, TileOutput at, int row) {
    if (operand_source) operand = *operand_source;
    if (sine_source) sine = *sine_source;
    if (cache) cache += *p.position * p.layers[at.layer].cache.token_stride;
    if (adapted) change = adapter_change(p.layers[at.layer].adapter, at.output, row);
  }

  // For the whole warp. An output's partner is kTilePairs lanes away.
  __device__ void finish(const MatvecParams& p, int side, float sum) const {
    T last = T(sum * scale + float(bias));
    if (out) *out = last;
    if (adapted) *adapted = last = T(float(last) + change);
    if (scaled) *scaled = last = T(float(last) * factor);
    float value = last;
    const float partner = from_lane_xor(value, kTilePairs);
    if (result) {
      if (p.epilogue == Epilogue::kAdd) {
        value += float(operand);
      } else if (p.epilogue != Epilogue::kRotate) {
        value = activated<sizeof(T) == 2>(p.activation, value) * (p.epilogue == Epilogue::kGate ? partner : 1.f);
      } else if (sine_source) {
        value = value * float(operand) + (side ? partner : -partner) * float(sine);
      }
      *result = last = T(value);
    }
    if (cache) *cache = last;
  }

 private:
  T *out, *adapted, *scaled, *result, *cache = nullptr;
  const T *operand_source = nullptr, *sine_source = nullptr;  // an operand is the residual or the cosine
  T bias = {}, operand = {}, sine = {};
  float scale = 1.f, change = 0.f, factor;
};

}  // namespace fastpatch
