// One token through a short causal convolution of each channel, whose last inputs are its state.
#pragma once

#include "kernels/recurrent/sequence.h"

namespace fastpatch {

constexpr int kMostTaps = 8;

struct ConvolutionStepParams {
  Sequence x;                  // one token, with a head for each channel
  Sequence in_gate, out_gate;  // like x, or absent. They multiply x and `out`.
  Array state;                 // [batch, channels, taps], oldest first; shifted in place
  Array weight, bias;          // [channels, taps], and [channels] or absent
  Array out, gated;            // [batch, channels]; `gated` comes with `out_gate`
  int batch, channels, taps;
  bool silu;
};

cudaError_t convolution_step(const ConvolutionStepParams& params, cudaStream_t stream);

}  // namespace fastpatch
