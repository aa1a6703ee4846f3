// The activation of a gate, chosen at run time.
#pragma once

#include "common/activation.cuh"
#include "kernels/experts/grouped.h"

namespace fastpatch {

inline __device__ Activated<8> activate_gate(const WeightedGate& gate, const Floats<8>& x) {
  switch (gate.activation) {
    case Activation::kSilu:
      return activate<Activation::kSilu, true>(x);
    case Activation::kGelu:
      return activate<Activation::kGelu, true>(x);
    case Activation::kGeluTanh:
      return activate<Activation::kGeluTanh, true>(x);
    default:
      return activate<Activation::kRelu, true>(x);
  }
}

}  // namespace fastpatch
