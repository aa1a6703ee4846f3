// A batch has too few groups to fill a GPU, so each group is cut into chunks. A first launch finds each chunk's mean
// and its sum of squared deviations. In the second, each block joins those of its group, and normalises its own chunk.
#include "common/activation.cuh"
#include "common/group.cuh"
#include "kernels/norm/group_norm.h"
#include "kernels/pointwise/any_floats.cuh"

namespace fastpatch {
namespace {

constexpr int kThreads = 256, kSlots = kGroupNormChunk / kThreads / kShareStep;

template <bool kWritesMoments>
__global__ void __launch_bounds__(kThreads) group_norm_kernel(const __grid_constant__ GroupNormParams p, int chunks) {
  __shared__ float scratch[2][scratch_size(kThreads, 1)];
  const Group<> block{kThreads};
  const int group_channels = p.channels / p.groups, size = group_channels * p.positions;
  const int64_t group = blockIdx.x / chunks;  // among those of the whole batch
  const int chunk = blockIdx.x % chunks;
  const auto size_of_chunk = [&](int number) { return float(min(kGroupNormChunk, size - number * kGroupNormChunk)); };
  int at[kSlots], channels[kSlots];
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const int place = chunk * kGroupNormChunk + (i * kThreads + threadIdx.x) * kShareStep;
    at[i] = place < size ? place : -1;
    channels[i] = max(at[i], 0) / p.positions;
  }
  await_earlier_kernels();

  ShareSlot x[kSlots];
  load_share(x, p.x, group * size, at);
  if (p.addend) {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) x[i] = x[i] + load_floats<1>(p.addend, group * group_channels + channels[i])[0];
  }
  float mean, squares = 0.f;
  if (kWritesMoments || chunks == 1) {
    mean = block.all_reduce(sum_of_share<false>(x, at), Sum{}, scratch[0]) / size_of_chunk(chunk);
    squares = sum_of_share<true>(x, at, mean);
  } else {
    const float2* moments = p.moments + group * chunks;
    float total = 0.f;
    for (int i = threadIdx.x; i < chunks; i += kThreads) total += moments[i].x * size_of_chunk(i);
    mean = block.all_reduce(total, Sum{}, scratch[0]) / size;
    for (int i = threadIdx.x; i < chunks; i += kThreads) {
      squares += moments[i].y + (moments[i].x - mean) * (moments[i].x - mean) * size_of_chunk(i);
    }
  }
  squares = block.all_reduce(squares, Sum{}, scratch[1]);
  if constexpr (kWritesMoments) {
    if (threadIdx.x == 0) p.moments[blockIdx.x] = {mean, squares};
  } else {
    const float factor = rsqrtf(squares / size + p.eps);
    const int first_channel = blockIdx.x / chunks % p.groups * group_channels;
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const float weight = p.weight ? load_floats<1>(p.weight, first_channel + channels[i])[0] : 1.f;
      const float bias = p.bias ? load_floats<1>(p.bias, first_channel + channels[i])[0] : 0.f;
      x[i] = (x[i] + -mean) * (factor * weight) + bias;
      if (p.applies_silu) x[i] = activate<Activation::kSilu>(x[i]).value;
    }
    store_share(x, p.out, group * size, at);
  }
}

}  // namespace

cudaError_t group_norm(const GroupNormParams& p, cudaStream_t stream) {
  const int chunks = ceil_div(int64_t(p.channels / p.groups) * p.positions, kGroupNormChunk);
  const unsigned grid = grid_of(p.batch * p.groups * chunks);
  if (chunks > 1) {
    const cudaError_t status = launch_early(group_norm_kernel<true>, grid, kThreads, stream, p, chunks);
    if (status != cudaSuccess) return status;
  }
  return launch_early(group_norm_kernel<false>, grid, kThreads, stream, p, chunks);
}

}  // namespace fastpatch
