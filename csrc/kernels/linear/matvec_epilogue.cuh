// What follows a matrix-vector product. A thread finishes a pair of outputs that need each other.
#pragma once

#include "common/activation.cuh"
#include "kernels/linear/matvec.h"

namespace fastpatch {

constexpr int kTilePairs = 8;  // the columns of one mma

// A gate and its up projection, the two features that RoPE turns together, or else any two outputs.
struct OutputPair {
  int layers[2], outputs[2];

  __device__ OutputPair(const MatvecParams& p, int tile, int column) {
    static_assert(kMostMatvecLayers == 3);
    const bool gated = p.epilogue == Epilogue::kGate;
    layers[0] = (tile >= p.layers[1].first_tile) + (tile >= p.layers[2].first_tile), layers[1] = layers[0] + gated;
    const unsigned pair = (tile - p.layers[layers[0]].first_tile) * kTilePairs + column;
    const unsigned distance = p.epilogue != Epilogue::kRotate ? kTilePairs : p.interleaved ? 1 : p.rotated / 2;
    outputs[0] = gated ? pair : pair + pair / distance * distance;
    outputs[1] = gated ? pair : outputs[0] + distance;
  }
};

inline __device__ float activated(Activation activation, float x) {
  switch (activation) {
    case Activation::kSilu:
      return activate<Activation::kSilu, true>(x).value;
    case Activation::kSigmoid:
      return activate<Activation::kSigmoid, true>(x).value;
    case Activation::kGelu:
      return activate<Activation::kGelu, true>(x).value;
    case Activation::kGeluTanh:
      return activate<Activation::kGeluTanh, true>(x).value;
    default:
      return activate<Activation::kRelu, true>(x).value;
  }
}

// Made before the product, so that its loads are not waited for after it.
template <class T>
struct PairEpilogue {
  T biases[2] = {}, operands[2] = {}, sines[2] = {};  // an operand is the residual or the cosine
  int position = 0;

  __device__ void load(const MatvecParams& p, const OutputPair& pair, int row) {
    if (p.position) position = *p.position;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[pair.layers[side]];
      const int output = pair.outputs[side];
      if (output >= layer.outputs) continue;
      if (layer.bias) biases[side] = static_cast<const T*>(layer.bias)[output];
      if (p.epilogue == Epilogue::kAdd && layer.result) {
        operands[side] = static_cast<const T*>(p.residual)[int64_t(row) * layer.outputs + output];
      } else if (p.epilogue == Epilogue::kRotate && output % p.head_size < p.rotated) {
        operands[side] = static_cast<const T*>(p.cos)[row * p.table_stride + output % p.head_size];
        sines[side] = static_cast<const T*>(p.sin)[row * p.table_stride + output % p.head_size];
      }
    }
  }

  __device__ void finish(const MatvecParams& p, const OutputPair& pair, int row, Floats<2> sums) const {
    const T outs[2] = {T(sums[0] + float(biases[0])), T(sums[1] + float(biases[1]))};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[pair.layers[side]];
      const int output = pair.outputs[side];
      if (output >= layer.outputs) continue;
      T last = static_cast<T*>(layer.out)[row * layer.out_stride + output] = outs[side];
      if (layer.result) {
        float value = outs[side];
        const float partner = outs[1 - side];
        if (p.epilogue == Epilogue::kAdd) {
          value += float(operands[side]);
        } else if (p.epilogue != Epilogue::kRotate) {
          value = activated(p.activation, value) * (p.epilogue == Epilogue::kGate ? partner : 1.f);
        } else if (output % p.head_size < p.rotated) {
          value = value * float(operands[side]) + (side ? partner : -partner) * float(sines[side]);
        }
        last = static_cast<T*>(layer.result)[int64_t(row) * layer.outputs + output] = T(value);
      }
      if (const HeadArray& cache = layer.cache; cache.data) {
        static_cast<T*>(cache.data)[row * cache.batch_stride + output / p.head_size * cache.head_stride +
                                    position * cache.token_stride + output % p.head_size] = last;
      }
    }
  }
};

}  // namespace fastpatch
