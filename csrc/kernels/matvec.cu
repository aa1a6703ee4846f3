#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/matvec.h"

namespace fastpatch {
namespace {

constexpr int kOutputs = 8;        // for each block: the columns of one mma
constexpr int kMaxWarps = 8;       // which share the inputs
constexpr int kLoadsInFlight = 8;  // of weights, for each thread
constexpr int kStep = 32;          // inputs that four lanes load at once
constexpr int kRun = kLoadsInFlight * kStep;

// Lane 4g + t holds eight inputs of weight row g and of x's row g. They are not the eight that mma expects there, but
// both operands are permuted alike, which leaves the sum the same. The launch bounds allow the registers for all
// of x's loads to be in flight too.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize, 3) matvec_kernel(MatvecParams p) {
#if __CUDA_ARCH__ >= 800
  __shared__ Floats<2> partial[kMaxWarps][kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize;
  const int row = lane / 4, first_output = blockIdx.x * kOutputs;
  const T* weight = static_cast<const T*>(p.weight.data) + int64_t(first_output + row) * p.inputs;
  const T* x = static_cast<const T*>(p.x.data) + int64_t(row) * p.inputs;
  const auto fetch = [&](const T* source, bool exists, int input) {
    return bit_cast<Pack<uint32_t, 4>>(load_if<8>(exists && input < p.inputs, source + input));
  };

  const bool has_output = first_output + row < p.outputs;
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
    if (output >= p.outputs) break;
    const float bias = p.bias ? float(static_cast<const T*>(p.bias.data)[output]) : 0.f;
    static_cast<T*>(p.out.data)[int64_t(row) * p.outputs + output] = T(total[i] + bias);
  }
#else
  __trap();
#endif
}

}  // namespace

cudaError_t matvec(const MatvecParams& p, cudaStream_t stream) {
  const int warps = std::min<int64_t>(ceil_div(p.inputs, kRun), kMaxWarps);
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return launch_early(matvec_kernel<typename decltype(tag)::type>, grid_of(ceil_div(p.outputs, kOutputs)),
                        warps * kWarpSize, stream, p);
  });
}

}  // namespace fastpatch
