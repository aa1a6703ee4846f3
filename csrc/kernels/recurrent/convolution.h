// A short causal convolution of each channel over whole texts, with an optional SiLU, and its gradients.
#pragma once

#include "kernels/recurrent/sequence.h"

namespace fastpatch {

constexpr int kMostTextTaps = 4;
constexpr int kConvolutionRun = 32;  // tokens that one thread walks

struct ConvolutionParams {
  Sequence x;          // [batch, tokens, channels], with rows on 16 bytes
  Array weight, bias;  // [channels, taps], and [channels] or absent
  Sequence d_out;      // like x; absent in the forward pass
  Array result;        // the output or the gradient of x, contiguous
  // [batch * runs, taps + 1, channels], or null: each run's part of the gradients of the weight and then the bias.
  float* d_parameters;
  int batch, tokens, channels, taps;  // `channels` is a multiple of 4
  bool silu;
};

cudaError_t convolution(const ConvolutionParams& params, cudaStream_t stream);

}  // namespace fastpatch
