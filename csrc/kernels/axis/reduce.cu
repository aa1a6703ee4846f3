#include "kernels/axis/axis_walk.cuh"

namespace fastpatch {
namespace {

constexpr int kLoadsInFlight = 8;

template <class T, class Op>
__global__ void __launch_bounds__(kMaxBlockSize) reduce_kernel(const T* x, Array out, AxisWalk walk) {
  using A = Accumulator<T>;
  __shared__ A scratch[kMaxBlockSize];
  const auto place = walk.place();
  const Op op;

  A value = Op::template identity<A>();
#pragma unroll kLoadsInFlight
  for (int64_t i = walk.group.rank(); i < place.length; i += walk.group.size) {
    value = op(value, A(x[place.first + i * walk.axis.inner]));
  }
  value = walk.group.all_reduce(value, op, scratch);
  if (place.active && walk.group.rank() == 0) store_accumulated(out, place.chunk_result, value);
}

}  // namespace

cudaError_t reduce_axis(Array x, Array out, Axis axis, ReduceOp op, cudaStream_t stream) {
  const AxisWalk walk(axis, kLoadsInFlight);
  return dispatch_number(x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const auto launch = [&](auto combine) {
      reduce_kernel<T, decltype(combine)>
          <<<walk.grid_size(), walk.block_size(), 0, stream>>>(static_cast<const T*>(x.data), out, walk);
      return cudaGetLastError();
    };
    if (op == ReduceOp::kSum) return launch(Sum{});
    if (op == ReduceOp::kMax) return launch(Max{});
    if (op == ReduceOp::kMin) return launch(Min{});
    if constexpr (std::is_integral_v<T>) {
      if (op == ReduceOp::kBitAnd) return launch(BitAnd{});
      if (op == ReduceOp::kBitOr) return launch(BitOr{});
      if (op == ReduceOp::kBitXor) return launch(BitXor{});
    }
    return cudaErrorInvalidValue;
  });
}

}  // namespace fastpatch
