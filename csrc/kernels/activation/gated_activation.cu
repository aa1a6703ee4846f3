#include "common/activation.cuh"
#include "common/launch.cuh"
#include "kernels/activation/gated_activation.h"

namespace fastpatch {
namespace {

constexpr int kBlockSize = 256;
constexpr int kPacksPerThread = 2;

template <class T>
__device__ T* element(const RowArray& rows, int64_t row, int64_t column) {
  return static_cast<T*>(rows.array.data) + row * rows.stride + column;
}

// Backward, `flowing` is the incoming gradient; forward, it is the output.
template <class T, int N, Activation kActivation, bool kBackward>
__device__ void apply(const GatedParams& p, const RowArray& flowing, const RowArray& grad_gate,
                      const RowArray& grad_up) {
  await_earlier_kernels();
  int64_t rows[kPacksPerThread], columns[kPacksPerThread];
  Pack<T, N> gates[kPacksPerThread], ups[kPacksPerThread], grads[kPacksPerThread];
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    const int64_t pack = (int64_t(blockIdx.x) * kPacksPerThread + k) * kBlockSize + threadIdx.x;
    rows[k] = p.rows == 1 ? 0 : pack / (p.width / N);
    columns[k] = pack * N - rows[k] * p.width;
    if (rows[k] >= p.rows || columns[k] >= p.width) continue;
    gates[k] = load<N>(element<T>(p.gate, rows[k], columns[k]));
    if (p.up.array) ups[k] = load<N>(element<T>(p.up, rows[k], columns[k]));
    if constexpr (kBackward) grads[k] = load<N>(element<T>(flowing, rows[k], columns[k]));
  }
#pragma unroll
  for (int k = 0; k < kPacksPerThread; ++k) {
    if (rows[k] >= p.rows || columns[k] >= p.width) continue;
    const Activated<N> gate = activate<kActivation, sizeof(T) == 2>(widen(gates[k]));
    Floats<N> result = kBackward ? widen(grads[k]) * gate.slope : gate.value;
    if (p.up.array) {
      result = result * widen(ups[k]);
      if constexpr (kBackward) store(element<T>(grad_up, rows[k], columns[k]), narrow<T>(widen(grads[k]) * gate.value));
    }
    store(element<T>(kBackward ? grad_gate : flowing, rows[k], columns[k]), narrow<T>(result));
  }
}

template <class T, int N, Activation kActivation>
__global__ void __launch_bounds__(kBlockSize) gated_activation_kernel(GatedParams p, RowArray out) {
  apply<T, N, kActivation, false>(p, out, {}, {});
}

template <class T, int N, Activation kActivation>
__global__ void __launch_bounds__(kBlockSize)
    gated_activation_backward_kernel(GatedParams p, RowArray grad_out, RowArray grad_gate, RowArray grad_up) {
  apply<T, N, kActivation, true>(p, grad_out, grad_gate, grad_up);
}

// Calls visit(params, grid, type tag, pack size, activation).
template <class Visitor>
cudaError_t dispatch(GatedParams p, std::initializer_list<RowArray> others, Visitor visit) {
  const auto all = [&](auto holds) {
    return holds(p.gate) && holds(p.up) && std::all_of(others.begin(), others.end(), holds);
  };
  // Dense rows are one long row, which needs no division.
  if (all([&](RowArray rows) { return !rows.array || rows.stride == p.width; })) p.width *= p.rows, p.rows = 1;
  const bool vectorizable =
      all([&](RowArray rows) { return is_vectorizable(rows.array, p.width, p.rows > 1 ? rows.stride : 0); });
  return dispatch_float(p.gate.array.dtype, [&](auto tag) {
    constexpr int kWide = kPackSize<typename decltype(tag)::type>;
    return dispatch_value<1, kWide>(vectorizable ? kWide : 1, [&](auto size) {
      using A = Activation;
      return dispatch_value<A::kSilu, A::kGelu, A::kGeluTanh, A::kRelu>(p.activation, [&](auto activation) {
        return visit(p, grid_of(ceil_div(p.rows * p.width, size * kPacksPerThread * kBlockSize)), tag, size,
                     activation);
      });
    });
  });
}

}  // namespace

cudaError_t gated_activation(const GatedParams& params, RowArray out, cudaStream_t stream) {
  return dispatch(params, {out}, [&](const GatedParams& p, unsigned grid, auto tag, auto size, auto activation) {
    return launch_early(
        gated_activation_kernel<typename decltype(tag)::type, decltype(size)::value, decltype(activation)::value>, grid,
        kBlockSize, stream, p, out);
  });
}

cudaError_t gated_activation_backward(const GatedParams& params, RowArray grad_out, RowArray grad_gate,
                                      RowArray grad_up, cudaStream_t stream) {
  return dispatch(params, {grad_out, grad_gate, grad_up},
                  [&](const GatedParams& p, unsigned grid, auto tag, auto size, auto activation) {
                    return launch_early(
                        gated_activation_backward_kernel<typename decltype(tag)::type, decltype(size)::value,
                                                         decltype(activation)::value>,
                        grid, kBlockSize, stream, p, grad_out, grad_gate, grad_up);
                  });
}

}  // namespace fastpatch
