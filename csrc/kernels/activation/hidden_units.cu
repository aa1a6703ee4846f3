// Unlike in gated_activation.cu, a thread stays in its columns, where it holds the bias and sums its gradient.
#include "common/activation.cuh"
#include "common/dropout.cuh"
#include "kernels/activation/hidden_units.h"
#include "kernels/axis/column_sums.cuh"

namespace fastpatch {
namespace {

using Walk = StripWalk<32, 2>;
constexpr int kBackwardBlocks = 3;  // that a multiprocessor holds

template <class T, bool kBackward>
__global__ void __launch_bounds__(Walk::kBlockSize, sizeof(T) == 4 ? 2
                                                    : kBackward    ? kBackwardBlocks
                                                                   : 4)
    hidden_units_kernel(HiddenUnits units, HiddenGradients grads, Walk walk) {
  constexpr int N = kColumnsEach;
  const GatedParams& p = units.gated;
  const int column = walk.column();
  const int64_t rows = column < p.width ? p.rows : 0;
  await_earlier_kernels();

  const DropoutMask mask(units.dropout);
  const Columns bias = units.bias && rows ? load_floats<N>(units.bias, column) : Columns{};
  Columns sums = {};
  for (int64_t first = walk.first_row(); first < rows; first += walk.step()) {
    Pack<T, N> gates[Walk::kRows], ups[Walk::kRows], incoming[Walk::kRows];
#pragma unroll
    for (int k = 0; k < Walk::kRows; ++k) {
      const int64_t row = first + k * Walk::kThreadsDown;
      const auto fetch = [&](const void* data, int64_t stride) {
        return load_if<N>(data && row < rows, static_cast<const T*>(data) + row * stride + column);
      };
      gates[k] = fetch(p.gate.array.data, p.gate.stride);
      ups[k] = fetch(p.up.array.data, p.up.stride);
      if constexpr (kBackward) incoming[k] = fetch(grads.out, p.width);
    }
#pragma unroll
    for (int k = 0; k < Walk::kRows; ++k) {
      const int64_t row = first + k * Walk::kThreadsDown, index = row * p.width + column;
      if (row >= rows) break;
      const auto write = [&](void* data, const Columns& x) { store(static_cast<T*>(data) + index, narrow<T>(x)); };
      Activated<N> gate = activate_as<sizeof(T) == 2>(p.activation, widen(gates[k]) + bias);
      if (mask.dropped_levels) {
        const Columns factors = mask.factors(index);
        gate = {gate.value * factors, gate.slope * factors};
      }
      if (p.up.array) {
        if constexpr (kBackward) write(grads.up, widen(incoming[k]) * gate.value);
        gate = {gate.value * widen(ups[k]), gate.slope * widen(ups[k])};
      }
      if constexpr (kBackward) {
        const Columns grad = widen(incoming[k]) * gate.slope;
        write(grads.gate, grad);
        sums = sums + grad;
      } else {
        write(units.out, gate.value);
      }
    }
  }
  if constexpr (kBackward) {
    __shared__ Columns shared[Walk::kBlockSize];
    if (!grads.bias) return;
    sum_down_block(sums, Walk::kThreadsAcross, shared, [&](int offset, float total) {
      const int at = walk.strip_start() + offset;
      if (at < p.width) grads.partials[walk.part() * p.width + at] = total;
    });
  }
}

template <bool kBackward>
cudaError_t launch(const HiddenUnits& units, const HiddenGradients& grads, int parts, cudaStream_t stream) {
  const Walk walk = Walk::of(units.gated.width, parts);
  return dispatch_float(units.gated.gate.array.dtype, [&](auto tag) {
    return launch_early(hidden_units_kernel<typename decltype(tag)::type, kBackward>, walk.grid(), Walk::kBlockSize,
                        stream, units, grads, walk);
  });
}

}  // namespace

cudaError_t hidden_units(const HiddenUnits& units, cudaStream_t stream) {
  return launch<false>(units, {}, Walk::parts_for(units.gated.rows, units.gated.width, 8), stream);
}

int hidden_unit_parts(int64_t rows, int width) { return Walk::parts_for(rows, width, kBackwardBlocks); }

cudaError_t hidden_units_backward(const HiddenUnits& units, const HiddenGradients& grads, cudaStream_t stream) {
  const int width = units.gated.width, parts = hidden_unit_parts(units.gated.rows, width);
  const cudaError_t status = launch<true>(units, grads, parts, stream);
  if (status != cudaSuccess || !grads.bias) return status;
  return add_up_partials(grads.partials, parts, 1, {{grads.bias}, width}, stream);
}

}  // namespace fastpatch
