// Applies a short list of steps to each row of a tensor, which stays in registers. ops/pointwise/chain.py has the
// steps.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kChainOperands = 6, kChainAxes = 3, kChainStepBits = 4;

enum class ChainStep { kEnd, kAdd, kMultiply, kScale, kLayerNorm, kRmsNorm, kRotate, kRotatePairs, kKeep };

// Its rows start on 16 bytes. One that is narrower than the chain's is repeated along that.
struct ChainOperand {
  Array values;
  int64_t strides[kChainAxes];  // zero where it is broadcast
  int width;                    // a multiple of 8
};

struct ChainParams {
  ChainOperand x, operands[kChainOperands];  // in the order in which the steps take them
  ChainOperand out, kept;
  unsigned sizes[kChainAxes];  // of the axes before the last
  uint64_t steps;              // the first in the lowest bits; at most one is a norm
  float eps;
};

cudaError_t chain(const ChainParams& params, cudaStream_t stream);

}  // namespace fastpatch
