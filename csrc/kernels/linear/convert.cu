#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/linear/convert.h"

namespace fastpatch {
namespace {

constexpr int kBlockSize = 256, kPack = 8;
constexpr int kCastSpan = kBlockSize * kPack;
constexpr int kPacksUnpacked = 4, kNestedBlockSize = 256;

__global__ void __launch_bounds__(kBlockSize) casts_kernel(const __grid_constant__ CastParams p) {
  int at = 0;
  int64_t block = blockIdx.x;
  while (block >= ceil_div(p.casts[at].count, kCastSpan)) block -= ceil_div(p.casts[at++].count, kCastSpan);
  const Cast& cast = p.casts[at];
  const int64_t first = block * kCastSpan + threadIdx.x * kPack;
  await_earlier_kernels();
  if (first + kPack <= cast.count) return store_floats(cast.target, first, load_floats<kPack>(cast.source, first));
  for (int64_t i = first; i < cast.count; ++i) store_floats(cast.target, i, load_floats<1>(cast.source, i));
}

__global__ void __launch_bounds__(kBlockSize) add_kernel(Array a, Array b, Array out, int64_t count) {
  const int64_t first = int64_t(blockIdx.x) * kCastSpan + threadIdx.x * kPack;
  await_earlier_kernels();
  if (first + kPack <= count)
    return store_floats(out, first, load_floats<kPack>(a, first) + load_floats<kPack>(b, first));
  for (int64_t i = first; i < count; ++i) store_floats(out, i, load_floats<1>(a, i) + load_floats<1>(b, i));
}

__global__ void __launch_bounds__(kBlockSize)
    unpack_four_bit_kernel(const __grid_constant__ FourBitMatrix m, Array out, int block_shift) {
  __shared__ float code[16];
  if (threadIdx.x < 16) code[threadIdx.x] = m.code[threadIdx.x];
  __syncthreads();
  await_earlier_kernels();
  const int64_t first = (int64_t(blockIdx.x) * kPacksUnpacked * kBlockSize + threadIdx.x) * kPack;
  uint32_t indices[kPacksUnpacked];
  float scales[kPacksUnpacked];
#pragma unroll
  for (int k = 0; k < kPacksUnpacked; ++k) {
    const int64_t place = min(first + k * kCastSpan, m.count - kPack), block = place >> block_shift;
    indices[k] = reinterpret_cast<const uint32_t*>(m.data)[place / kPack];
    if (m.nested_code) {
      const float inner = m.nested_code[static_cast<const uint8_t*>(m.scales)[block]];
      scales[k] =
          __fmul_rn(inner, m.nested_scales[block / kNestedBlockSize]) + *m.nested_offset;  // as bitsandbytes rounds
    } else {
      scales[k] = static_cast<const float*>(m.scales)[block];
    }
  }
#pragma unroll
  for (int k = 0; k < kPacksUnpacked; ++k) {
    Floats<kPack> weights;
#pragma unroll
    for (int i = 0; i < kPack; ++i) weights[i] = code[indices[k] >> 4 * (i ^ 1) & 15] * scales[k];
    if (first + k * kCastSpan < m.count) store_floats(out, first + k * kCastSpan, weights);
  }
}

}  // namespace

cudaError_t casts(const CastParams& params, cudaStream_t stream) {
  int64_t blocks = 0;
  for (const Cast& cast : params.casts) blocks += ceil_div(cast.count, kCastSpan);
  return launch_early(casts_kernel, grid_of(blocks), kBlockSize, stream, params);
}

cudaError_t add(Array a, Array b, Array out, int64_t count, cudaStream_t stream) {
  return launch_early(add_kernel, grid_of(ceil_div(count, kCastSpan)), kBlockSize, stream, a, b, out, count);
}

cudaError_t unpack_four_bit(const FourBitMatrix& matrix, Array out, cudaStream_t stream) {
  const unsigned grid = grid_of(ceil_div(matrix.count, kPacksUnpacked * kCastSpan));
  return launch_early(unpack_four_bit_kernel, grid, kBlockSize, stream, matrix, out, __builtin_ctz(matrix.block_size));
}

}  // namespace fastpatch
