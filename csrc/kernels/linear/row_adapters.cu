// Two launches: x @ down.T in slices of the inputs, and then the rest. Both are so small that their latency is all that
// counts, so each thread holds its weights before the kernel ahead has ended, and then makes one trip to memory.
#include "common/dropout.cuh"
#include "kernels/linear/matvec_epilogue.cuh"
#include "kernels/linear/matvec_memory.cuh"
#include "kernels/linear/row_adapters.h"

namespace fastpatch {
namespace {

constexpr int kDownThreads = kAdapterSlice / 8, kUpThreads = 128;
constexpr int kRows = 8;  // of a block
constexpr int kQuad = 4;  // ranks
static_assert(kRows * kQuad == kWarpSize && kQuad * kQuad == kAdapterRanks);

// Loads that are all inside one branch can be in flight together.
template <class Visitor>
__device__ __forceinline__ void with_elements(const void* data, DType dtype, Visitor visit) {
  if (dtype == DType::kFloat32) return visit(static_cast<const float*>(data));
  if (dtype == DType::kFloat16) return visit(static_cast<const __half*>(data));
  visit(static_cast<const __nv_bfloat16*>(data));
}

// The choices of a block's rows, one in each of a warp's first lanes.
struct Choices {
  bool exists, is_given;
  int choice;

  __device__ Choices(const RowAdapterParams& p, int first_row) {
    const int lane = threadIdx.x % kWarpSize;
    exists = lane < kRows && first_row + lane < p.rows, is_given = p.choices;
    choice = exists && is_given ? __ldcg(p.choices + first_row + lane) : 0;
  }

  // A bit for each row.
  __device__ unsigned served_by(const RowAdapter& adapter) const {
    return __ballot_sync(~0u, exists && (!is_given || choice == adapter.number));
  }
};

// Past L1, which only the wait for earlier kernels is sure to have cleared.
template <class T>
__device__ Pack<T, 8> load_from_l2(const T* source) {
  Pack<uint4, sizeof(T) / 2> bits;
#pragma unroll
  for (int i = 0; i < sizeof(T) / 2; ++i) bits[i] = __ldcg(reinterpret_cast<const uint4*>(source) + i);
  return bit_cast<Pack<T, 8>>(bits);
}

// Gives lane i the warp's sum of value i. Each round, a lane hands half of its values to its partner.
template <int N>
__device__ float sum_each(const Floats<N>& values) {
  if constexpr (N == 1) {
    return values[0];
  } else {
    const bool is_upper = threadIdx.x & N / 2;
    Floats<N / 2> kept;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float low = values[i], high = values[i + N / 2];
      kept[i] = (is_upper ? high : low) + from_lane_xor(is_upper ? low : high, N / 2);
    }
    return sum_each(kept);
  }
}

// A block takes four ranks, eight rows and one slice of the inputs.
template <class T>
__global__ void __launch_bounds__(kDownThreads, 2)
    row_adapters_down_kernel(const __grid_constant__ RowAdapterParams p, unsigned groups, unsigned slices) {
  __shared__ float partial[kDownThreads / kWarpSize][kWarpSize];
  const int first_row = blockIdx.x % groups * kRows, slice = blockIdx.x / groups % slices;
  const int place = blockIdx.x / groups / slices * kQuad;
  int index = 0;
  while (index + 1 < p.adapter_count && place >= p.adapters[index + 1].first_rank) ++index;
  const RowAdapter& adapter = p.adapters[index];
  const int rank = place - adapter.first_rank, input = slice * kAdapterSlice + threadIdx.x * 8;
  const bool has_inputs = input < p.inputs;

  release_next_kernel();
  Floats<8> weights[kQuad];
  with_elements(adapter.down, adapter.dtype, [&](const auto* down) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const bool exists = has_inputs && rank + i < adapter.rank;
      weights[i] = widen(load_if<8>(exists, down + int64_t(rank + i) * p.inputs + input));
    }
  });
  if (!p.is_input_ready) await_earlier_kernels();

  const Choices choices(p, first_row);
  if (choices.served_by(adapter)) {
    const auto offset_of = [&](int row) { return int64_t(min(first_row + row, p.rows - 1)) * p.inputs + input; };
    Pack<T, 8> values[kRows] = {};
    if (has_inputs) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        values[row] = load_from_l2(static_cast<const T*>(p.x.data) + offset_of(row));
    }
    const DropoutMask mask(adapter.dropout);
    Floats<kRows * kQuad> sums = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Floats<8> x = widen(values[row]);
      if (mask.key.x | mask.key.y) x = x * mask.factors(offset_of(row));
#pragma unroll
      for (int i = 0; i < kQuad; ++i) add_elements(sums[row * kQuad + i], x * weights[i]);
    }
    const int lane = threadIdx.x % kWarpSize, row = first_row + lane / kQuad;
    partial[threadIdx.x / kWarpSize][lane] = sum_each(sums);
    __syncthreads();
    if (threadIdx.x < kWarpSize && row < p.rows) {
      float total = 0.f;
#pragma unroll
      for (const auto& of_a_warp : partial) total += of_a_warp[lane];
      p.hidden[(int64_t(slice) * p.rows + row) * p.ranks + place + lane % kQuad] = total * adapter.scale;
    }
  }
  // The next kernel waits only for this one, which so must not end before the one ahead.
  if (p.is_input_ready && blockIdx.x == gridDim.x - 1) await_earlier_kernels();
}

__device__ Floats<kAdapterRanks> load_up(const RowAdapter& adapter, int output, int first) {
  Floats<kAdapterRanks> weights;
  with_elements(adapter.up, adapter.dtype, [&](const auto* up) {
    up += int64_t(output) * adapter.rank + first;
    if (adapter.rank % kQuad == 0) {
      Pack<Floats<kQuad>, kQuad> quads;
#pragma unroll
      for (int i = 0; i < kQuad; ++i)
        quads[i] = widen(load_if<kQuad>(first + i * kQuad < adapter.rank, up + i * kQuad));
      weights = bit_cast<Floats<kAdapterRanks>>(quads);
    } else {
#pragma unroll
      for (int i = 0; i < kAdapterRanks; ++i) weights[i] = first + i < adapter.rank ? float(up[i]) : 0.f;
    }
  });
  return weights;
}

// Four ranks of one row, added up over the slices.
__device__ Floats<kQuad> load_hidden(const RowAdapterParams& p, bool wanted, int row, int place) {
  constexpr int kBatch = 4;
  Floats<kQuad> total = {};
#pragma unroll 1
  for (int done = 0; done * kAdapterSlice < p.inputs; done += kBatch) {
    Floats<kQuad> parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* source = p.hidden + (int64_t(done + i) * p.rows + row) * p.ranks + place;
      parts[i] = load_if<kQuad>(wanted && (done + i) * kAdapterSlice < p.inputs, source);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) total = total + parts[i];
  }
  return total;
}

__host__ __device__ int outputs_of_a_block(const RowAdapterParams& p) {
  return p.is_gated ? kUpThreads / 2 : kUpThreads;
}

// A thread takes one output in eight rows. With a gate, the block's second half has the second layer.
template <class T>
__global__ void __launch_bounds__(kUpThreads, 8)
    row_adapters_up_kernel(const __grid_constant__ RowAdapterParams p, unsigned groups) {
  __shared__ Floats<kQuad> hidden[kUpThreads / kWarpSize][kRows][kQuad];
  __shared__ float gated[kRows][kUpThreads / 2];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, first_row = blockIdx.x % groups * kRows;
  const int span = outputs_of_a_block(p), column = threadIdx.x & (span - 1);
  int index = 0, first_output = blockIdx.x / groups * span;
  while (first_output >= p.layers[index].outputs)
    first_output -= ceil_div(p.layers[index++].outputs, kUpThreads) * kUpThreads;
  const AdaptedLayer& layer = p.layers[index + (threadIdx.x >= span)];
  const int output = min(first_output + column, layer.outputs - 1);
  const auto offset_of = [&](int row) { return int64_t(min(first_row + row, p.rows - 1)) * layer.outputs + output; };

  release_next_kernel();
  Floats<kAdapterRanks> weights = load_up(p.adapters[layer.first_adapter], output, 0);
#pragma unroll 1
  for (int i = layer.first_adapter; i < layer.end_adapter && first_row == 0; ++i) {
    const int bytes = p.adapters[i].rank * size_of(p.adapters[i].dtype);
    prefetch_lines(static_cast<const char*>(p.adapters[i].up) + int64_t(output) * bytes, bytes, 0, 1);
  }
  await_earlier_kernels();

  const Choices choices(p, first_row);
  T products[kRows], residuals[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    products[row] = static_cast<const T*>(layer.product)[offset_of(row)];
    if (p.residual) residuals[row] = static_cast<const T*>(p.residual)[offset_of(row)];
  }
  Floats<kRows> changes = {};
#pragma unroll 1
  for (int i = layer.first_adapter; i < layer.end_adapter; ++i) {
    const RowAdapter& adapter = p.adapters[i];
    const unsigned served = choices.served_by(adapter);
#pragma unroll 1
    for (int first = 0; served && first < adapter.rank; first += kAdapterRanks) {
      if (first || i > layer.first_adapter) weights = load_up(adapter, output, first);
      const int own_row = lane / kQuad, place = adapter.first_rank + first + lane % kQuad * kQuad;
      hidden[warp][own_row][lane % kQuad] = load_hidden(p, served >> own_row & 1, first_row + own_row, place);
      __syncwarp();
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        float change = changes[row];
        add_elements(change, *reinterpret_cast<const Floats<kAdapterRanks>*>(hidden[warp][row]) * weights);
        if (served >> row & 1) changes[row] = change;  // One adapter's NaN must not reach another's rows.
      }
      __syncwarp();
    }
  }

  Floats<kRows> results;
#pragma unroll
  for (int row = 0; row < kRows; ++row) results[row] = float(T(float(products[row]) + changes[row]));
  if (p.is_gated) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (threadIdx.x >= span) gated[row][column] = results[row];
    }
    __syncthreads();
    if (threadIdx.x >= span) return;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      results[row] = activated<sizeof(T) == 2>(p.activation, results[row]) * gated[row][column];
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (first_row + row < p.rows && first_output + column < layer.outputs)
      static_cast<T*>(layer.out)[offset_of(row)] = T(results[row] + float(residuals[row]));
  }
}

}  // namespace

cudaError_t row_adapters(const RowAdapterParams& p, cudaStream_t stream) {
  const unsigned groups = ceil_div(p.rows, kRows), slices = ceil_div(p.inputs, kAdapterSlice);
  unsigned tiles = 0;
  for (int i = 0; i < (p.is_gated ? 1 : p.layer_count); ++i)
    tiles += ceil_div(p.layers[i].outputs, outputs_of_a_block(p));
  return dispatch_float(p.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const cudaError_t status = launch_early(row_adapters_down_kernel<T>, grid_of(groups * slices * p.ranks / kQuad),
                                            kDownThreads, stream, p, groups, slices);
    return status ? status
                  : launch_early(row_adapters_up_kernel<T>, grid_of(groups * tiles), kUpThreads, stream, p, groups);
  });
}

}  // namespace fastpatch
