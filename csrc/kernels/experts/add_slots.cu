// A thread takes 16 bytes of a token's row, and adds its slots in their order.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/experts/grouped.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 128, kInFlight = 4;

template <class T>
__global__ void __launch_bounds__(kThreads) add_slots_kernel(const T* rows, T* out, int slots, int width) {
  const unsigned blocks = ceil_div(width, 8 * kThreads);
  const int64_t token = blockIdx.x / blocks;
  const int column = 8 * (blockIdx.x % blocks * kThreads + threadIdx.x);
  if (column >= width) return;
  Floats<8> sum = {};
  for (int first = 0; first < slots; first += kInFlight) {
    Pack<T, 8> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      packs[i] = load_if<8>(first + i < slots, rows + (token * slots + first + i) * width + column);
#pragma unroll
    for (const auto& pack : packs) sum = sum + widen(pack);
  }
  store(out + token * width + column, narrow<T>(sum));
}

}  // namespace

cudaError_t add_slots(Array rows, void* out, int tokens, int slots_per_token, int width, cudaStream_t stream) {
  return dispatch_half(rows.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    add_slots_kernel<<<grid_of(tokens * ceil_div(width, 8 * kThreads)), kThreads, 0, stream>>>(
        static_cast<const T*>(rows.data), static_cast<T*>(out), slots_per_token, width);
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
