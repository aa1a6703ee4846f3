#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/linear/convert.h"
#include "kernels/linear/dequantize.cuh"

namespace fastpatch {
namespace {

constexpr int kBlockSize = 256, kPack = 8;
constexpr int kCastSpan = kBlockSize * kPack;
constexpr int kPacksUnpacked = 4, kUnpackSpan = kPacksUnpacked * kWarpSize * kPack;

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

// A warp takes a span of one row, and each lane finds the scale of 32 of its weights.
template <int kBits>
__global__ void __launch_bounds__(kBlockSize)
    unpack_kernel(const __grid_constant__ Element element, const __grid_constant__ PackedWeight w, Array out,
                  unsigned outputs, int inputs, unsigned spans) {
  __shared__ float values[1 << kBits];
  if (threadIdx.x < 1 << kBits) {
    values[threadIdx.x] = kBits == 4 ? element.code[threadIdx.x] : eight_bit_value(element.format, threadIdx.x);
  }
  __syncthreads();
  const unsigned warp = blockIdx.x * (kBlockSize / kWarpSize) + threadIdx.x / kWarpSize, output = warp / spans;
  const int lane = threadIdx.x % kWarpSize, first = (warp - output * spans) * kUnpackSpan;
  const int64_t start = int64_t(output) * inputs;
  ScaleRow row;
  row.aim(w, output);
  await_earlier_kernels();
  if (output >= outputs) return;
  const auto input_of = [&](int k) { return first + (k * kWarpSize + lane) * kPack; };
  Pack<uint32_t, kBits / 4> words[kPacksUnpacked];
#pragma unroll
  for (int k = 0; k < kPacksUnpacked; ++k) {
    const int64_t place = start + min(input_of(k), inputs - kPack);
    words[k] = load<kBits / 4>(static_cast<const uint32_t*>(w.data) + place / (32 / kBits));
  }
  const int own_input = min(first + 32 * lane, inputs - 1);
  StoredScale stored = {};
  if (w.zeros) row.fetch_zero(w, stored, own_input);
  const float own_scale = row.scale_at(w, own_input), own_zero = w.zeros ? row.zero(stored) : 0.f;
#pragma unroll
  for (int k = 0; k < kPacksUnpacked; ++k) {
    const float scale = from_lane(own_scale, 8 * k + lane / 4), zero = from_lane(own_zero, 8 * k + lane / 4);
    if (kBits == 4 && element.format == WeightFormat::kHighFirst) {
      words[k][0] = (words[k][0] >> 4 & 0x0f0f0f0f) | (words[k][0] << 4 & 0xf0f0f0f0);
    }
    Floats<kPack> weights;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      weights[i] = (values[words[k][i * kBits / 32] >> i * kBits % 32 & ((1 << kBits) - 1)] - zero) * scale;
    }
    if (input_of(k) < inputs) store_floats(out, start + input_of(k), weights);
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

cudaError_t unpack(const Element& element, const PackedWeight& weight, Array out, int outputs, int inputs,
                   cudaStream_t stream) {
  const int64_t spans = ceil_div(inputs, kUnpackSpan);
  return launch_early(element.bits() == 4 ? unpack_kernel<4> : unpack_kernel<8>,
                      grid_of(ceil_div(outputs * spans, kBlockSize / kWarpSize)), kBlockSize, stream, element, weight,
                      out, unsigned(outputs), inputs, unsigned(spans));
}

}  // namespace fastpatch
