// A warp takes a sorted row, and so holds all the terms of its routing weight's gradient.
#include "common/activation.cuh"
#include "common/group.cuh"
#include "kernels/experts/grouped.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads) weighted_gate_kernel(const GateParams p) {
  const int64_t row = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarpSize;
  if (row >= p.slots) return;
  const int lane = threadIdx.x % kWarpSize, slot = p.order[row];
  const float weight = load_floats<1>(p.gate.weights, slot)[0];
  const T* product = static_cast<const T*>(p.product.data) + row * 2 * p.width;
  T* out = static_cast<T*>(p.out) + row * (kBackward ? 2 : 1) * p.width;
  float grad_weight = 0.f;
  for (int column = 8 * lane; column < p.width; column += 8 * kWarpSize) {
    const auto gate = load_if<8>(true, product + column), up = load_if<8>(true, product + p.width + column);
    const auto grad = load_if<8>(kBackward, static_cast<const T*>(p.grad) + row * p.width + column);
    const Activated<8> activated = activate_as<true>(p.gate.activation, widen(gate));
    if constexpr (kBackward) {
      const Floats<8> grad_activated = widen(grad) * widen(up);
      add_elements(grad_weight, grad_activated * activated.value);
      store(out + column, narrow<T>(grad_activated * activated.slope * weight));
      store(out + p.width + column, narrow<T>(widen(grad) * activated.value * weight));
    } else {
      store(out + column, narrow<T>(activated.value * widen(up) * weight));
    }
  }
  if constexpr (kBackward) {
    grad_weight = Group<>{kWarpSize}.reduce_in_warp(grad_weight, Sum{});
    if (lane == 0) store_floats({p.grad_weights, p.gate.weights.dtype}, slot, Floats<1>{grad_weight});
  }
}

}  // namespace

cudaError_t weighted_gate(const GateParams& p, cudaStream_t stream) {
  return dispatch_half(p.product.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto kernel = p.grad ? weighted_gate_kernel<T, true> : weighted_gate_kernel<T, false>;
    kernel<<<grid_of(ceil_div(p.slots, kWarps)), kThreads, 0, stream>>>(p);
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
