// What the experts' kernels share: their weights, as ops/experts/weights.py describes them, and their gate.
#pragma once

#include "common/activation.h"
#include "kernels/linear/weights.h"

namespace fastpatch {

constexpr WeightFormat kSwizzled = WeightFormat(-1);

// The experts' matrices follow each other, and so do their scales, so output i of expert e is row e * outputs + i.
struct StoredExperts {
  Element element;
  PackedWeight weight;         // a plain one has only its `data`
  int count, outputs, inputs;  // the last two are multiples of 8
};

// min(activation(min(gate, limit)), activated_limit) * (clamp(up, low, high) + offset), of the rounded product.
struct ExpertGate {
  bool interleaved;  // whether gate and up are the even and odd columns, or else the two halves
  Activation activation;
  float sharpness;  // kSilu is x * sigmoid(sharpness * x)
  float limit, activated_limit, low, high, offset;
};

}  // namespace fastpatch
