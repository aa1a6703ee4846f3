#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/pointwise/transpose.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 128, kSide = 8;
constexpr int kLanesAcross = 8, kLanesDown = kWarpSize / kLanesAcross;

// Each thread turns a square in its registers, and each warp a tile of those squares.
template <class T>
__global__ void __launch_bounds__(kThreads) transpose_kernel(TransposeParams p, unsigned across, unsigned down) {
  const unsigned tile = blockIdx.x * (kThreads / kWarpSize) + threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int column = (tile % across * kLanesAcross + lane % kLanesAcross) * kSide;
  const int row = (tile / across % down * kLanesDown + lane / kLanesAcross) * kSide;
  const int64_t entry = tile / across / down;
  await_earlier_kernels();
  if (entry >= p.batch || row >= p.rows || column >= p.columns) return;

  const T* source = static_cast<const T*>(p.x.data) + (entry * p.rows + row) * p.columns + column;
  const int64_t target = (entry * p.columns + column) * p.rows + row;
  Pack<T, kSide> square[kSide], residual[kSide];
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    square[i] = load<kSide>(source + int64_t(i) * p.columns);
    residual[i] =
        load_if<kSide>(bool(p.residual), static_cast<const T*>(p.residual.data) + target + int64_t(i) * p.rows);
  }
  const Floats<kSide> bias = widen(load_if<kSide>(bool(p.bias), static_cast<const T*>(p.bias.data) + column));
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    Pack<T, kSide> turned;
#pragma unroll
    for (int j = 0; j < kSide; ++j) turned[j] = square[j][i];
    if (p.bias || p.residual) turned = narrow<T>(widen(turned) + bias[i] + widen(residual[i]));
    store(static_cast<T*>(p.out.data) + target + int64_t(i) * p.rows, turned);
  }
}

// Each thread takes the taps of 8 rows. They lie together, and come through shared memory so that loads coalesce.
__global__ void __launch_bounds__(kThreads)
    transpose_taps_kernel(const uint4* x, uint4* out, unsigned count, int packs) {
  __shared__ uint4 staged[kThreads * kTaps];
  const int64_t first = int64_t(blockIdx.x) * kThreads * kTaps;
  await_earlier_kernels();
  Pack<uint16_t, kSide> taps[kTaps];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    const int64_t at = first + i * kThreads + threadIdx.x;
    taps[i] = load_if<kSide>(at < int64_t(count) * kTaps, reinterpret_cast<const uint16_t*>(x + at));
  }
#pragma unroll
  for (int i = 0; i < kTaps; ++i) staged[i * kThreads + threadIdx.x] = bit_cast<uint4>(taps[i]);
  __syncthreads();
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
#pragma unroll
  for (int i = 0; i < kTaps; ++i) taps[i] = bit_cast<Pack<uint16_t, kSide>>(staged[threadIdx.x * kTaps + i]);
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    Pack<uint16_t, kSide> turned;
#pragma unroll
    for (int j = 0; j < kSide; ++j) turned[j] = taps[(j * kTaps + tap) / kSide][(j * kTaps + tap) % kSide];
    out[(int64_t(index / packs) * kTaps + tap) * packs + index % packs] = bit_cast<uint4>(turned);
  }
}

}  // namespace

cudaError_t transpose(const TransposeParams& p, cudaStream_t stream) {
  if (p.columns == kTaps) {
    const int64_t count = p.batch * p.rows / kSide;
    return launch_early(transpose_taps_kernel, grid_of(ceil_div(count, kThreads)), kThreads, stream,
                        static_cast<const uint4*>(p.x.data), static_cast<uint4*>(p.out.data), unsigned(count),
                        p.rows / kSide);
  }
  const unsigned across = ceil_div(p.columns, kLanesAcross * kSide), down = ceil_div(p.rows, kLanesDown * kSide);
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return launch_early(transpose_kernel<typename decltype(tag)::type>,
                        grid_of(ceil_div(p.batch * across * down, kThreads / kWarpSize)), kThreads, stream, p, across,
                        down);
  });
}

}  // namespace fastpatch
