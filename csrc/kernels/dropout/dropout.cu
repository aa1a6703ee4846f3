#include "common/dropout.cuh"
#include "common/launch.cuh"
#include "kernels/dropout/dropout.h"

namespace fastpatch {
namespace {

constexpr int kBlockSize = 256;

__global__ void __launch_bounds__(kBlockSize) dropout_kernel(Array x, Array out, int64_t count, DropoutParams params) {
  await_earlier_kernels();
  const int64_t first = (int64_t(blockIdx.x) * kBlockSize + threadIdx.x) * 8;
  const Floats<8> factors = DropoutMask(params).factors(first);
  if (first + 8 <= count) return store_floats(out, first, load_floats<8>(x, first) * factors);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < count) store_floats(out, first + i, load_floats<1>(x, first + i) * factors[i]);
  }
}

}  // namespace

cudaError_t dropout(Array x, Array out, int64_t count, DropoutParams params, cudaStream_t stream) {
  return launch_early(dropout_kernel, grid_of(ceil_div(count, 8 * kBlockSize)), kBlockSize, stream, x, out, count,
                      params);
}

}  // namespace fastpatch
