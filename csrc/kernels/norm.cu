#include "kernels/norm_row.cuh"

namespace fastpatch {
namespace {

template <int N>
__device__ Floats<N> saturate(Floats<N> y) {
#pragma unroll
  for (int i = 0; i < N; ++i) y[i] = fabsf(y[i]) > kHalfMax ? copysignf(kHalfMax, y[i]) : y[i];  // NaN stays
  return y;
}

template <class T, int kPacks, NormVariant kVariant, bool kUniform>
__global__ void __launch_bounds__(kMaxNormBlock)
    norm_kernel(NormInputs in, DType rounding, Array out, T* sum, int group_size) {
  using Slice = RowSlice<T, kPacks>;
  constexpr int N = Slice::N;
  constexpr bool kFused = kVariant == NormVariant::kFused, kCentered = kVariant == NormVariant::kCentered;
  // One pack a thread is the shape for few rows, where a late weight load would add a memory latency.
  constexpr bool kEarlyWeight = kPacks == 1;
  __shared__ float scratch[2][scratch_size(kMaxNormBlock, 1)];

  await_earlier_kernels();
  if constexpr (kUniform) {
    assume_uniform<T>(in, out);
    rounding = rounding == DType::kFloat32 ? DType::kFloat32 : kDTypeOf<T>;
  }
  const Group<> group{group_size};
  const int64_t row = int64_t(blockIdx.x) * group.tiles_per_block() + group.tile();
  const Slice slice(group, row < in.rows ? in.width : 0);
  const T* x_row = static_cast<const T*>(in.x.data) + row * in.x_stride;
  const T* other_row = static_cast<const T*>(in.other.data) + row * in.other_stride;

  Pack<T, N> x[Slice::kSlots], other[Slice::kSlots];
  RawPack<kPackSize<T>> early_weight;
  Floats<N> values[Slice::kSlots];
  const auto fetch = [&](int slot, auto column) {
    x[slot] = load<N>(x_row + column);
    if constexpr (kFused) other[slot] = load<N>(other_row + column);
    if (kEarlyWeight && in.weight) early_weight.load(in.weight, column);
  };
  const auto prepare = [&](int slot, auto) {
    values[slot] = widen(x[slot]);
    if (kFused && in.fusion == NormFusion::kAddBefore) {
      other[slot] = narrow<T>(values[slot] + widen(other[slot]));
      values[slot] = widen(other[slot]);
    } else if (kFused && in.fusion == NormFusion::kGateBefore) {
      values[slot] = values[slot] * open_gate(in, widen(other[slot])).value;
    }
  };
  const auto pass = [&](auto visit) {
    slice.for_each([&](int slot, auto column) {
      if constexpr (!Slice::kResident) fetch(slot, column), prepare(slot, column);
      visit(slot, column);
    });
  };
  if constexpr (Slice::kResident) slice.for_each(fetch), slice.for_each(prepare);

  float mean = 0.f, squares = 0.f;
  const auto centered = [&](int slot) { return kCentered ? values[slot] + -mean : values[slot]; };
  if constexpr (kCentered) {
    pass([&](int slot, auto) { add_elements(mean, values[slot]); });
    mean = group.all_reduce(mean, Sum{}, scratch[0]) * in.per_column;
  }
  pass([&](int slot, auto) { add_elements(squares, centered(slot) * centered(slot)); });
  const float inverse_rms = rsqrtf(group.all_reduce(squares, Sum{}, scratch[1]) * in.per_column + in.eps);

  pass([&](int slot, auto column) {
    const int64_t index = row * in.width + column;
    Floats<N> y = round_to(rounding, centered(slot) * inverse_rms);
    if constexpr (kEarlyWeight) {
      y = y * (early_weight.widen(in.weight.dtype) + in.weight_offset);
    } else {
      y = y * load_scale<N>(in, column);
    }
    if (kCentered && in.bias) y = y + load_floats<N>(in.bias, column);
    if constexpr (kFused) {
      if (in.fusion == NormFusion::kAddBefore) store(sum + index, other[slot]);
      if (in.fusion == NormFusion::kAddAfter) y = round_to(out.dtype, y) + widen(other[slot]);
      if (in.fusion == NormFusion::kGateAfter) y = y * open_gate(in, widen(other[slot])).value;
    }
    if (in.clamp) y = saturate(y);
    store_floats(out, index, y);
  });
}

// Few rows are bound by latency and want many threads; many rows want several loads in flight for each thread.
int wanted_packs(const NormInputs& in) {
  const int64_t packs = in.rows * in.width * size_of(in.x.dtype) / 16;
  return knob("FP_PACKS", packs <= 128 * 1024 ? 1 : 4);
}

}  // namespace

cudaError_t norm(const NormInputs& in, DType rounding, Array out, Array sum, cudaStream_t stream) {
  const bool uniform = is_uniform(in, out);
  const RowShape shape = row_shape(in.width, in.x.dtype, uniform ? wanted_packs(in) : kMaxPacks);
  const bool resident = fits_in_registers(in) && is_vectorizable(out) && is_vectorizable(sum);
  return dispatch_norm(in, resident ? shape.packs : kStreamed, uniform, [&](auto tag, auto packs, auto variant, auto same) {
    using T = typename decltype(tag)::type;
    return launch_early(norm_kernel<T, decltype(packs)::value, decltype(variant)::value, decltype(same)::value>,
        grid_of(ceil_div(in.rows, shape.rows_per_block())), shape.block_size(), stream,
            in, rounding, out, static_cast<T*>(sum.data), shape.group_size);
  });
}

}  // namespace fastpatch
