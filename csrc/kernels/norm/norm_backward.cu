#include "kernels/norm/norm_row.cuh"

namespace fastpatch {
namespace {

__device__ void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Each group walks every partial_rows-th row and keeps its share of the weight gradient in registers.
// The statistics are recomputed: that costs no memory traffic, and the forward pass saves nothing.
template <class Kind>
__global__ void __launch_bounds__(kMaxNormBlock)
    norm_backward_kernel(NormInputs in, NormGradients grads, int group_size, bool prefetches) {
  using T = typename Kind::T;
  using Slice = RowSlice<T, Kind::kPacks>;
  constexpr int N = Slice::N;
  constexpr bool kCentered = Kind::kCentered;
  using Moments = Floats<kCentered ? 4 : 2>;
  __shared__ float mean_scratch[scratch_size(kMaxNormBlock, 1)];
  __shared__ Moments moment_scratch[2][scratch_size(kMaxNormBlock, 1)];  // rows alternate, which saves a barrier

  Kind::assume(in, grads.out);
  const Group<> group{group_size};
  const int64_t partial_row = int64_t(blockIdx.x) * group.tiles_per_block() + group.tile();
  const bool fused = in.fusion != NormFusion::kNone;
  const bool gate_before = in.fusion == NormFusion::kGateBefore;
  const bool gate_after = in.fusion == NormFusion::kGateAfter;

  Floats<N> weight_sums[Slice::kSlots] = {}, bias_sums[Slice::kSlots] = {};
  const auto write_partials = [&](int slot, auto column) {
    const int64_t index = partial_row * in.width + column;
    if (grads.weight_partials) store(grads.weight_partials + index, weight_sums[slot]);
    if (kCentered && grads.bias_partials) store(grads.bias_partials + index, bias_sums[slot]);
  };
  // A streamed row keeps its running sums in memory.
  const auto read_partials = [&](int slot, auto column) {
    const int64_t index = partial_row * in.width + column;
    if (grads.weight_partials) weight_sums[slot] = load<N>(grads.weight_partials + index);
    if (kCentered && grads.bias_partials) bias_sums[slot] = load<N>(grads.bias_partials + index);
  };
  if constexpr (!Slice::kResident) Slice(group, in.width).for_each(write_partials);

  struct Operands {
    Pack<T, N> x[Slice::kSlots], other[Slice::kSlots], incoming[Slice::kSlots];
  };
  const auto fetch = [&](Operands& into, int64_t row) {
    const Slice slice(group, row < in.rows ? in.width : 0);
    slice.fetch(into.x, static_cast<const T*>(in.x.data) + row * in.x_stride);
    slice.fetch(into.other, static_cast<const T*>(in.other.data) + row * in.other_stride, fused);
    if constexpr (Kind::kUniform) slice.fetch(into.incoming, static_cast<const T*>(grads.out.data) + row * in.width);
  };
  // Where registers allow, the next row loads while this one is worked on.
  constexpr bool kHoldsNextRow = Kind::kUniform && Kind::kPacks < kMaxPacks;
  Operands next;
  if constexpr (kHoldsNextRow) fetch(next, partial_row);

  int parity = 0;
  for (int64_t first_row = 0; first_row < in.rows; first_row += grads.partial_rows, parity ^= 1) {
    const int64_t row = first_row + partial_row;
    const Slice slice(group, row < in.rows ? in.width : 0);
    const T* x_row = static_cast<const T*>(in.x.data) + row * in.x_stride;
    const T* other_row = static_cast<const T*>(in.other.data) + row * in.other_stride;

    Operands own;
    auto &x = own.x, &other = own.other, &incoming = own.incoming;
    const auto prefetch_next_row = [&](int, auto column) {
      prefetch_to_l2(x_row + grads.partial_rows * in.x_stride + column);
      if (fused) prefetch_to_l2(other_row + grads.partial_rows * in.other_stride + column);
      const int64_t index = (row + grads.partial_rows) * in.width + column;
      prefetch_to_l2(static_cast<const char*>(grads.out.data) + index * size_of(grads.out.dtype));
    };
    if constexpr (kHoldsNextRow) {
      own = next;
      fetch(next, row + grads.partial_rows);
    } else if constexpr (Slice::kResident) {
      fetch(own, row);
      if (prefetches && row + grads.partial_rows < in.rows) slice.for_each(prefetch_next_row);
    }

    float mean = 0.f;
    // Calls visit(slot, column, the norm's centred input, the incoming gradient, the gate).
    const auto pass = [&](auto visit) {
      slice.for_each([&](int slot, auto column) {
        if constexpr (!Slice::kResident) {
          x[slot] = load<N>(x_row + column);
          if (fused) other[slot] = load<N>(other_row + column);
        }
        const Floats<N> grad =
            Kind::kUniform ? widen(incoming[slot]) : load_floats<N>(grads.out, row * in.width + column);
        Floats<N> value = kCentered ? widen(x[slot]) + -mean : widen(x[slot]);
        Activated<N> gate = {};
        if (gate_before || gate_after) gate = open_gate(in, widen(other[slot]));
        visit(slot, column, gate_before ? value * gate.value : value, grad, gate);
        if constexpr (Kind::kUniform) keep_narrow(x[slot]), keep_narrow(incoming[slot]);
      });
    };

    if constexpr (kCentered) {
      float total = 0.f;
      pass([&](int, auto, auto value, auto, auto) { add_elements(total, value); });
      mean = group.all_reduce(total, Sum{}, mean_scratch) * in.per_column;
    }

    Moments moments = {};
    pass([&](int, auto column, auto value, auto grad, auto gate) {
      const Floats<N> scaled = (gate_after ? grad * gate.value : grad) * load_scale<N>(in, column);
      add_elements(moments[0], value * value);
      add_elements(moments[1], value * scaled);
      if constexpr (kCentered) add_elements(moments[2], scaled);
    });
    moments = group.all_reduce(moments, Sum{}, moment_scratch[parity]) * in.per_column;
    const float inverse_rms = rsqrtf(moments[0] + in.eps), projection = moments[1] * inverse_rms;

    pass([&](int slot, auto column, auto value, auto grad, auto gate) {
      const int64_t index = row * in.width + column;
      const Floats<N> normed = value * inverse_rms, scale = load_scale<N>(in, column);
      T* grad_other = static_cast<T*>(grads.other.data) + index;
      if (gate_after) {
        store(grad_other, narrow<T>(grad * normed * scale * gate.slope));
        grad = grad * gate.value;
      }
      Floats<N> grad_x = grad * scale + normed * -projection;
      if constexpr (kCentered) grad_x = grad_x + -moments[2];
      grad_x = grad_x * inverse_rms;
      if (gate_before) {
        store(grad_other, narrow<T>(grad_x * widen(x[slot]) * gate.slope));
        grad_x = grad_x * gate.value;
      }
      if (in.fusion == NormFusion::kAddBefore) grad_x = grad_x + widen(other[slot]);
      store(static_cast<T*>(grads.x.data) + index, narrow<T>(grad_x));

      if constexpr (!Slice::kResident) read_partials(slot, column);
      weight_sums[slot] = weight_sums[slot] + grad * normed;
      if constexpr (kCentered) bias_sums[slot] = bias_sums[slot] + grad;
      if constexpr (!Slice::kResident) write_partials(slot, column);
    });
  }
  if constexpr (Slice::kResident) Slice(group, in.width).for_each(write_partials);
}

// Measured: few packs and the next row in flight do best, unless that leaves many threads without a pack. Many packs
// take fewer instructions for each element, which a gate needs to keep up with memory faster than an H100's.
RowShape backward_shape(const NormInputs& in, Array grad_out) {
  constexpr int kH100BusBits = 5120;
  const bool gated = in.fusion == NormFusion::kGateBefore || in.fusion == NormFusion::kGateAfter;
  const RowShape few = row_shape(in.width, in.x.dtype, 2), many = row_shape(in.width, in.x.dtype, kMaxPacks);
  if (gated && device_attribute(cudaDevAttrGlobalMemoryBusWidth) > kH100BusBits) return many;
  const int64_t packs = ceil_div(in.width * size_of(in.x.dtype), 16);
  if (packs <= kWarpSize) return in.fusion == NormFusion::kGateAfter ? row_shape(in.width, in.x.dtype, 1) : few;
  const bool is_filled = 4 * packs > 3 * (gated ? few.packs : 2) * few.group_size;
  return is_filled && (in.fusion != NormFusion::kNone || is_uniform(in, grad_out)) ? few : many;
}

}  // namespace

int64_t norm_partial_rows(const NormInputs& in, Array grad_out) {
  const RowShape shape = backward_shape(in, grad_out);
  const int blocks = multiprocessor_count() * (kMaxNormBlock / shape.block_size());
  return std::min<int64_t>(ceil_div(in.rows, shape.rows_per_block()), blocks) * shape.rows_per_block();
}

cudaError_t norm_backward(const NormInputs& in, const NormGradients& grads, cudaStream_t stream) {
  const RowShape shape = backward_shape(in, grads.out);
  const bool resident = fits_in_registers(in) && is_vectorizable(grads.out);
  using F = NormFusion;
  // Three operands' next rows, at four packs a thread, would leave L2 again before their turn.
  const bool prefetches = in.fusion == F::kNone || shape.packs < kMaxPacks;
  return dispatch_norm<F::kNone, F::kAddBefore, F::kGateBefore, F::kGateAfter>(
      in, resident ? shape.packs : kStreamed, is_uniform(in, grads.out), [&](auto kind) {
        // Without a gate, only a row of 16 bytes comes with one pack a thread. That is not worth kernels of its own.
        using Kind = decltype(kind);
        constexpr int kPacks = Kind::kPacks == 1 && !Kind::kGated ? 2 : Kind::kPacks;
        norm_backward_kernel<typename Kind::template WithPacks<kPacks>>
            <<<grid_of(grads.partial_rows / shape.rows_per_block()), shape.block_size(), 0, stream>>>(
                in, grads, shape.group_size, prefetches);
        return cudaGetLastError();
      });
}

}  // namespace fastpatch
