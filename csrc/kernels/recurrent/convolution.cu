// A thread walks a run of tokens with four channels, and keeps the last few tokens in registers.
#include "common/activation.cuh"
#include "common/launch.cuh"
#include "kernels/recurrent/convolution.h"
#include "kernels/recurrent/scalars.cuh"

namespace fastpatch {
namespace {

constexpr int kBlock = 128, kWidth = 4, kTaps = kMostTextTaps;
using Channels = Floats<kWidth>;

// The last few values, oldest first.
struct Recent {
  Channels values[kTaps];

  __device__ void push(const Channels& newest) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) values[i] = i + 1 < kTaps ? values[i + 1] : newest;
  }
};

// The gradient of a token needs those of the outputs after it, so the backward pass walks on past its run.
template <class T, bool kIsBackward>
__global__ void __launch_bounds__(kBlock) convolution_kernel(ConvolutionParams p) {
  constexpr int kLag = kIsBackward ? kTaps - 1 : 0, kAtOnce = kIsBackward ? 7 : 8;
  static_assert((kConvolutionRun + kLag) % kAtOnce == 0);
  const int blocks_per_run = ceil_div(p.channels, kBlock * kWidth), runs = ceil_div(p.tokens, kConvolutionRun);
  const int run = blockIdx.x / blocks_per_run, batch = run / runs, first = run % runs * kConvolutionRun;
  const int channel = (blockIdx.x % blocks_per_run * kBlock + threadIdx.x) * kWidth;
  const int end = min(first + kConvolutionRun, p.tokens), unused_taps = kTaps - p.taps;
  if (channel >= p.channels) return;

  const auto fetch_token = [&](const Sequence& x, int token) {
    const T* source = static_cast<const T*>(x.array.data) + x.offset(batch, token, 0) + channel;
    return load_if<kWidth>(token >= 0 && token < p.tokens, source);
  };
  Recent inputs = {}, d_sums = {};
  Channels weights[kTaps], bias, d_weights[kTaps] = {}, d_bias = {};
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap) inputs.values[tap] = widen(fetch_token(p.x, first - kTaps + tap));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const int64_t index = int64_t(channel + i) * p.taps + tap - unused_taps;
      weights[tap][i] = value_of(p.weight, fetch(p.weight, index, tap >= unused_taps));
      if (!tap) bias[i] = value_of(p.bias, fetch(p.bias, channel + i));
    }
  }

  for (int start = first; start < end + kLag; start += kAtOnce) {
    Pack<T, kWidth> x[kAtOnce], d_out[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x[i] = fetch_token(p.x, start + i);
      if constexpr (kIsBackward) d_out[i] = fetch_token(p.d_out, start + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      inputs.push(widen(x[i]));
      Channels result = bias;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) result = result + inputs.values[tap] * weights[tap];
      const Activated<kWidth> activated = activate<Activation::kSilu>(result);
      if constexpr (kIsBackward) {
        d_sums.push(p.silu ? widen(d_out[i]) * activated.slope : widen(d_out[i]));
        const Channels own = start + i < end ? d_sums.values[kTaps - 1] : Channels{};
        result = {}, d_bias = d_bias + own;
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
          result = result + d_sums.values[kTaps - 1 - tap] * weights[tap];
          d_weights[tap] = d_weights[tap] + own * inputs.values[tap];
        }
      } else if (p.silu) {
        result = activated.value;
      }
      if (const int token = start + i - kLag; token >= first && token < end) {
        store(static_cast<T*>(p.result.data) + (int64_t(batch) * p.tokens + token) * p.channels + channel,
              narrow<T>(result));
      }
    }
  }
  if (!kIsBackward || !p.d_parameters) return;
  float* parts = p.d_parameters + int64_t(run) * (p.taps + 1) * p.channels + channel;
#pragma unroll
  for (int tap = 0; tap <= kTaps; ++tap) {
    if (tap >= unused_taps) store(parts + (tap - unused_taps) * p.channels, tap < kTaps ? d_weights[tap] : d_bias);
  }
}

}  // namespace

cudaError_t convolution(const ConvolutionParams& p, cudaStream_t stream) {
  if (p.taps > kTaps || p.channels % kWidth) return cudaErrorInvalidValue;
  const int64_t blocks = p.batch * ceil_div(p.tokens, kConvolutionRun) * ceil_div(p.channels, kBlock * kWidth);
  return dispatch_float(p.x.array.dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    const auto kernel = p.d_out.array ? convolution_kernel<T, true> : convolution_kernel<T, false>;
    kernel<<<grid_of(blocks), kBlock, 0, stream>>>(p);
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
