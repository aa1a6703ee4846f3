#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/matvec.h"

namespace fastpatch {
namespace {

constexpr int kOutputs = 8;         // for each block: the columns of one mma
constexpr int kMaxWarps = 8;        // which share the inputs
constexpr int kResidentBlocks = 3;  // of that size, on each multiprocessor
constexpr int kLoadsInFlight = 8;   // of weights, for each thread
constexpr int kStep = 32;           // inputs that four lanes load at once
constexpr int kRun = kLoadsInFlight * kStep;

// Lane 4g + t holds eight inputs of weight row g and of x's row g. They are not the eight that mma expects there, but
// both operands are permuted alike, which leaves the sum the same. The launch bounds allow the registers for all
// of x's loads to be in flight too.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, kResidentBlocks)
    matvec_kernel(const __grid_constant__ MatvecParams p) {
#if __CUDA_ARCH__ >= 800
  __shared__ Floats<2> partial[kMaxWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int row = lane / 4;
  static_assert(kMostMatvecLayers == 3);
  const MatvecLayer& layer =
      p.layers[(blockIdx.x >= p.layers[1].first_block) + (blockIdx.x >= p.layers[2].first_block)];
  const int first_output = (blockIdx.x - layer.first_block) * kOutputs;
  const T* weight = static_cast<const T*>(layer.weight) + int64_t(first_output + row) * p.inputs;
  const T* x = static_cast<const T*>(p.x.data) + int64_t(row) * p.inputs;
  const auto fetch = [&](const T* source, bool exists, int input) {
    return bit_cast<Pack<uint32_t, 4>>(load_if<8>(exists && input < p.inputs, source + input));
  };

  const bool has_output = first_output + row < layer.outputs;
  const int own = lane % 4 * 8;
  Pack<uint32_t, 4> weights[kLoadsInFlight];
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) weights[i] = fetch(weight, has_output, warp * kRun + i * kStep + own);
  await_earlier_kernels();

  float sums[2][4] = {};
  for (int first = warp * kRun; first < p.inputs; first += warps * kRun) {
    Pack<uint32_t, 4> values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) values[i] = fetch(x, row < p.rows, first + i * kStep + own);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t a[4] = {values[i][2 * half], 0, values[i][2 * half + 1], 0};
        mma<T>(sums[half], a, &weights[i][2 * half]);
      }
      weights[i] = fetch(weight, has_output, first + warps * kRun + i * kStep + own);
    }
  }

  partial[warp][lane] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
  __syncthreads();
  if (warp != 0 || row >= p.rows) return;
  Floats<2> total = {};
  for (int part = 0; part < warps; ++part) total = total + partial[part][lane];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int output = first_output + lane % 4 * 2 + i;
    if (output >= layer.outputs) break;
    const float bias = layer.bias ? float(static_cast<const T*>(layer.bias)[output]) : 0.f;
    static_cast<T*>(layer.out)[int64_t(row) * layer.outputs + output] = T(total[i] + bias);
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t matvec(MatvecParams p, cudaStream_t stream) {
  int64_t blocks = 0;
  for (MatvecLayer& layer : p.layers) {
    layer.first_block = blocks;
    blocks += ceil_div(layer.outputs, kOutputs);
  }
  // Smaller blocks that all run at once, instead of a second wave that is mostly empty.
  const bool two_waves = ceil_div(blocks, kResidentBlocks * multiprocessor_count()) == 2;
  const int warps = std::min<int64_t>(ceil_div(p.inputs, kRun), two_waves ? kMaxWarps / 2 : kMaxWarps);
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return launch_early(matvec_kernel<typename decltype(tag)::type>, grid_of(blocks), warps * kWarpSize, stream, p);
  });
}

}  // namespace fastpatch
