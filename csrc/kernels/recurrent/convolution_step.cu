#include "common/activation.cuh"
#include "common/launch.cuh"
#include "kernels/recurrent/convolution_step.h"
#include "kernels/recurrent/scalars.cuh"

namespace fastpatch {
namespace {

constexpr int kBlock = 128;

// A thread takes one channel of one row.
__global__ void __launch_bounds__(kBlock) convolution_step_kernel(ConvolutionStepParams p) {
  const int blocks_per_row = ceil_div(p.channels, kBlock), batch = blockIdx.x / blocks_per_row;
  const int channel = blockIdx.x % blocks_per_row * kBlock + threadIdx.x;
  const int64_t index = int64_t(batch) * p.channels + channel;
  if (channel < p.channels) {
    prefetch(p.state, index * p.taps), prefetch(p.weight, int64_t(channel) * p.taps), prefetch(p.bias, channel);
  }
  await_earlier_kernels();
  if (channel >= p.channels) return;

  const auto fetch_input = [&](const Sequence& x) { return fetch(x.array, x.offset(batch, 0, channel)); };
  const uint32_t x = fetch_input(p.x), in_gate = fetch_input(p.in_gate), out_gate = fetch_input(p.out_gate);
  const uint32_t bias = fetch(p.bias, channel);
  uint32_t weights[kMostTaps], kept[kMostTaps];
#pragma unroll
  for (int tap = 0; tap < kMostTaps; ++tap) {
    weights[tap] = fetch(p.weight, int64_t(channel) * p.taps + tap, tap < p.taps);
    kept[tap] = fetch(p.state, index * p.taps + tap + 1, tap + 1 < p.taps);
  }

  float newest = value_of(p.x.array, x), sum = value_of(p.bias, bias);
  if (p.in_gate.array) newest = round_to<1>(p.state.dtype, {newest * value_of(p.in_gate.array, in_gate)})[0];
#pragma unroll
  for (int tap = 0; tap < kMostTaps; ++tap) {
    if (tap >= p.taps) break;
    const float input = tap + 1 < p.taps ? value_of(p.state, kept[tap]) : newest;
    sum += input * value_of(p.weight, weights[tap]);
    put(p.state, index * p.taps + tap, input);
  }
  if (p.silu) sum *= sigmoid(sum);
  put(p.out, index, sum);
  if (p.gated) put(p.gated, index, sum * value_of(p.out_gate.array, out_gate));
}

}  // namespace

cudaError_t convolution_step(const ConvolutionStepParams& p, cudaStream_t stream) {
  if (p.taps > kMostTaps) return cudaErrorInvalidValue;
  return launch_early(convolution_step_kernel, grid_of(p.batch * ceil_div(p.channels, kBlock)), kBlock, stream, p);
}

}  // namespace fastpatch
