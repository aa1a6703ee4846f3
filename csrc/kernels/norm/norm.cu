#include "kernels/norm/norm_row.cuh"

namespace fastpatch {
namespace {

template <int N>
__device__ Floats<N> saturate(Floats<N> y) {
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] = fabsf(y[i]) > kHalfMax ? copysignf(kHalfMax, y[i]) : y[i];  // NaN stays
  return y;
}

template <class Kind>
__global__ void __launch_bounds__(kMaxNormBlock)
    norm_kernel(NormInputs in, DType rounding, Array out, void* sum, int group_size) {
  using T = typename Kind::T;
  using Slice = RowSlice<T, Kind::kPacks>;
  constexpr int N = Slice::N;
  __shared__ float scratch[2][scratch_size(kMaxNormBlock, 1)];

  Kind::assume(in, out);
  if (Kind::kUniform && rounding != DType::kFloat32) rounding = kDTypeOf<T>;
  const bool fused = in.fusion != NormFusion::kNone, gate_before = in.fusion == NormFusion::kGateBefore;
  const Group<> group{group_size};
  const int64_t row = int64_t(blockIdx.x) * group.tiles_per_block() + group.tile();
  const Slice slice(group, row < in.rows ? in.width : 0);
  const T* x_row = static_cast<const T*>(in.x.data) + row * in.x_stride;
  const T* other_row = static_cast<const T*>(in.other.data) + row * in.other_stride;
  await_earlier_kernels();

  Pack<T, N> x[Slice::kSlots], other[Slice::kSlots], weight[Slice::kSlots];
  Floats<N> gated[Slice::kSlots];
  const auto gate_of = [&](int slot) { return open_gate(in, widen(other[slot])).value; };
  const auto prepare = [&](int slot, auto column) {
    if (in.fusion == NormFusion::kAddBefore) {
      x[slot] = narrow<T>(widen(x[slot]) + widen(other[slot]));
      if (sum) store(static_cast<T*>(sum) + row * in.width + column, x[slot]);
    }
    if (Kind::kUniform && gate_before) gated[slot] = widen(x[slot]) * gate_of(slot);
  };
  if constexpr (Slice::kResident) {
    slice.fetch(x, x_row);
    slice.fetch(other, other_row, fused);
    if constexpr (Kind::kUniform) slice.fetch(weight, in.weight.data, bool(in.weight));
    slice.for_each(prepare);
  }
  float mean = 0.f, squares = 0.f;
  // Calls visit(slot, column, the norm's centred input).
  const auto pass = [&](auto visit) {
    slice.for_each([&](int slot, auto column) {
      if constexpr (!Slice::kResident) {
        x[slot] = load<N>(x_row + column);
        if (fused) other[slot] = load<N>(other_row + column);
        prepare(slot, column);
      }
      const Floats<N> value = !gate_before     ? widen(x[slot])
                              : Kind::kUniform ? gated[slot]
                                               : widen(x[slot]) * gate_of(slot);
      visit(slot, column, Kind::kCentered ? value + -mean : value);
      keep_narrow(x[slot]);
    });
  };

  if constexpr (Kind::kCentered) {
    float total = 0.f;
    pass([&](int, auto, auto value) { add_elements(total, value); });
    mean = group.all_reduce(total, Sum{}, scratch[0]) * in.per_column;
  }
  pass([&](int, auto, auto value) { add_elements(squares, value * value); });
  const float inverse_rms = rsqrtf(group.all_reduce(squares, Sum{}, scratch[1]) * in.per_column + in.eps);

  pass([&](int slot, auto column, auto value) {
    Floats<N> y = round_to(rounding, value * inverse_rms);
    y = y * (Kind::kUniform ? widen(weight[slot]) + in.weight_offset : load_scale<N>(in, column));
    if (Kind::kCentered && in.bias) y = y + load_floats<N>(in.bias, column);
    if (in.fusion == NormFusion::kAddAfter) y = round_to(out.dtype, y) + widen(other[slot]);
    if (in.fusion == NormFusion::kGateAfter) y = y * gate_of(slot);
    store_floats(out, row * in.width + column, in.clamp ? saturate(y) : y);
  });
}

// Few rows are bound by latency and want many threads; many rows want several loads in flight for each thread.
int wanted_packs(const NormInputs& in) {
  const int64_t packs = in.rows * in.width * size_of(in.x.dtype) / 16;
  return packs <= 128 * 1024 ? 1 : in.width <= 256 ? 2 : 4;
}

}  // namespace

cudaError_t norm(const NormInputs& in, DType rounding, Array out, Array sum, cudaStream_t stream) {
  using F = NormFusion;
  const bool uniform = is_uniform(in, out);
  const RowShape shape = row_shape(in.width, in.x.dtype, uniform ? wanted_packs(in) : kMaxPacks);
  const bool resident = fits_in_registers(in) && is_vectorizable(out) && is_vectorizable(sum);
  return dispatch_norm<F::kAddBefore, F::kAddBefore, F::kAddAfter, F::kGateBefore, F::kGateAfter>(
      in, resident ? shape.packs : kStreamed, uniform, [&](auto kind) {
        return launch_early(norm_kernel<decltype(kind)>, grid_of(ceil_div(in.rows, shape.rows_per_block())),
                            shape.block_size(), stream, in, rounding, out, sum.data, shape.group_size);
      });
}

}  // namespace fastpatch
