#include "kernels/axis/axis_walk.cuh"

namespace fastpatch {
namespace {

constexpr int kLoadsInFlight = 4;

template <class T>
__global__ void __launch_bounds__(kMaxBlockSize)
    cumsum_kernel(const T* x, const Accumulator<T>* chunk_sums, Array out, AxisWalk walk, bool reverse) {
  using A = Accumulator<T>;
  __shared__ A scratch[kMaxBlockSize];
  const auto place = walk.place();
  const auto group = walk.group;
  const int64_t inner = walk.axis.inner;

  A carry = 0;
  if (place.active && place.chunk != (reverse ? walk.axis.chunks - 1 : 0)) {
    carry = chunk_sums[place.chunk_result + (reverse ? inner : -inner)];
  }

  // Every thread takes the same number of steps, since all must reach each shuffle and barrier.
  const int64_t steps = ceil_div(walk.chunk_length, group.size);
  const auto position = [&](int64_t step) { return (reverse ? steps - 1 - step : step) * group.size + group.rank(); };
  for (int64_t first = 0; first < steps; first += kLoadsInFlight) {
    A values[kLoadsInFlight];
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      const int64_t i = position(first + k);
      values[k] = first + k < steps && i < place.length ? A(x[place.first + i * inner]) : A(0);
    }
#pragma unroll
    for (int k = 0; k < kLoadsInFlight; ++k) {
      if (first + k >= steps) break;
      A total;
      const A sum = carry + group.inclusive_sum(values[k], reverse, total, scratch);
      group.sync();
      carry += total;
      const int64_t i = position(first + k);
      if (i < place.length) store_accumulated(out, place.first + i * inner, sum);
    }
  }
}

}  // namespace

cudaError_t cumsum_axis(Array x, Array chunk_sums, Array out, Axis axis, bool reverse, cudaStream_t stream) {
  const AxisWalk walk(axis, kLoadsInFlight);
  return dispatch_number(x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    cumsum_kernel<T><<<walk.grid_size(), walk.block_size(), 0, stream>>>(
        static_cast<const T*>(x.data), static_cast<const Accumulator<T>*>(chunk_sums.data), out, walk, reverse);
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
