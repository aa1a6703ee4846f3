// The kernels of norm.cu are built for one dtype each. These take any mix, by giving each thread just eight columns.
#include "common/dropout.cuh"
#include "common/group.cuh"
#include "kernels/axis/column_sums.cuh"
#include "kernels/norm/residual.h"

namespace fastpatch {
namespace {

constexpr int kMaxBlock = kMaxResidualWidth / kColumnsEach, kMinForwardBlock = 128;
constexpr int kScratch = scratch_size(kMaxBlock, 1);

int group_size_for(int width) { return std::max(power_of_two_for(width / kColumnsEach, kMaxBlock), kWarpSize); }

__device__ float total_of(const Columns& values) {
  float total = 0.f;
  add_elements(total, values);
  return total;
}

// A thread past the row's end has zeros, and keeps them.
template <class RowGroup>
__device__ Columns centered(const Columns& values, bool is_active, float per_column, RowGroup group, float* scratch) {
  const float mean = group.all_reduce(total_of(values), Sum{}, scratch) * per_column;
  return values + (is_active ? -mean : 0.f);
}

__device__ Columns vector_at(Array vector, int column, bool is_active) {
  return vector && is_active ? load_floats<kColumnsEach>(vector, column) : Columns{};
}

__global__ void __launch_bounds__(kMaxBlock, 3) residual_kernel(ResidualSettings p, ResidualForward a, int group_size) {
  __shared__ float scratch[2][kScratch];
  const Group<> group{group_size};
  const int column = group.rank() * kColumnsEach;
  const int64_t row = int64_t(blockIdx.x) * group.tiles_per_block() + group.tile(), index = row * p.width + column;
  const bool is_active = row < p.rows && column < p.width;
  await_earlier_kernels();

  PendingColumns residual, update;
  residual.fetch(a.residual, index, is_active);
  update.fetch(a.update, index, is_active);
  Columns added = vector_at(a.update_bias, column, is_active);
  const DropoutMask mask(p.dropout);
  added = added + update.as(a.update.dtype);
  if (mask.dropped_levels) added = added * mask.factors(index);
  Columns value = round_to(a.sum.dtype, residual.as(a.residual.dtype) + added);
  if (is_active) store_floats(a.sum, index, value);
  if (!a.normed) return;

  const float per_column = 1.f / p.width;
  if (p.center) value = centered(value, is_active, per_column, group, scratch[0]);
  const float squares = group.all_reduce(total_of(value * value), Sum{}, scratch[1]);
  if (!is_active) return;
  value = round_to(a.rounding, value * rsqrtf(squares * per_column + p.eps));
  value = value * (vector_at(p.weight, column, true) + p.weight_offset) + vector_at(a.bias, column, true);
  store_floats(a.normed, index, value);
  if (a.rounded) store_floats(a.rounded, index, value);
}

// Each group walks down the rows with the next one in flight, and keeps its share of the vectors' gradients.
__global__ void __launch_bounds__(kMaxBlock)
    residual_backward_kernel(ResidualSettings p, ResidualBackward grads, int group_size) {
  __shared__ float mean_scratch[kScratch];
  __shared__ Floats<4> moment_scratch[2][kScratch];  // Rows alternate, which saves a barrier.
  __shared__ Columns column_scratch[kMaxBlock];
  const Group<Barrier::kNamed> group{group_size};
  const int column = group.rank() * kColumnsEach, step = gridDim.x * group.tiles_per_block();
  const bool is_active = column < p.width;
  const float per_column = 1.f / p.width;
  await_earlier_kernels();

  PendingColumns kept_sum, of_sum, of_normed;
  Pack<uint16_t, kColumnsEach> of_rounded;
  const auto fetch = [&](int64_t row) {
    const int64_t index = row * p.width + column;
    const bool wanted = is_active && row < p.rows;
    kept_sum.fetch(grads.kept_sum, index, wanted);
    of_sum.fetch(grads.sum, index, wanted);
    of_normed.fetch(grads.normed, index, wanted);
    of_rounded = load_if<kColumnsEach>(wanted && grads.rounded, static_cast<uint16_t*>(grads.rounded.data) + index);
  };
  int64_t row = blockIdx.x * group.tiles_per_block() + group.tile();
  fetch(row);
  const DropoutMask mask(p.dropout);
  const Columns scale = vector_at(p.weight, column, is_active) + p.weight_offset;

  Columns sums[kMaxSummed] = {};
  for (int parity = 0; row < p.rows; row += step, parity ^= 1) {
    Columns value = kept_sum.as(grads.kept_sum.dtype), grad = of_sum.as(grads.sum.dtype);
    Columns incoming = of_normed.as(grads.normed.dtype);
    if (grads.rounded) incoming = incoming + PendingColumns{bit_cast<Floats<4>>(of_rounded)}.as(grads.rounded.dtype);
    fetch(row + step);

    if (grads.kept_sum) {
      if (p.center) value = centered(value, is_active, per_column, group, mean_scratch);
      const Columns scaled = incoming * scale;
      Floats<4> moments = {total_of(value * value), total_of(value * scaled), p.center ? total_of(scaled) : 0.f};
      moments = group.all_reduce(moments, Sum{}, moment_scratch[parity]) * per_column;
      const float inverse_rms = rsqrtf(moments[0] + p.eps);
      value = value * inverse_rms;
      grad = grad + (scaled + value * (-moments[1] * inverse_rms) + -moments[2]) * inverse_rms;
      sums[1] = sums[1] + incoming * value;
      sums[2] = sums[2] + incoming;
    }
    if (!is_active) continue;
    const int64_t index = row * p.width + column;
    if (grads.residual) store_floats(grads.residual, index, grad);
    if (mask.dropped_levels) grad = grad * mask.factors(index);
    if (grads.update) store_floats(grads.update, index, grad);
    sums[0] = sums[0] + grad;
  }

#pragma unroll
  for (int k = 0; k < kMaxSummed; ++k) {
    if (!grads.vectors.vectors[k]) continue;
    sum_down_block(sums[k], group_size, column_scratch, [&](int at, float total) {
      if (at < p.width) grads.partials[(blockIdx.x * kMaxSummed + k) * p.width + at] = total;
    });
  }
}

}  // namespace

cudaError_t residual_forward(const ResidualSettings& p, const ResidualForward& arrays, cudaStream_t stream) {
  const int group_size = group_size_for(p.width), block = std::max(group_size, kMinForwardBlock);
  return launch_early(residual_kernel, grid_of(ceil_div(p.rows, block / group_size)), block, stream, p, arrays,
                      group_size);
}

int residual_parts(int64_t rows, int width) {
  return int(std::min<int64_t>(ceil_div(rows, kMaxBlock / group_size_for(width)), multiprocessor_count()));
}

cudaError_t residual_backward(const ResidualSettings& p, const ResidualBackward& grads, cudaStream_t stream) {
  const int parts = residual_parts(p.rows, p.width);
  const cudaError_t status =
      launch_early(residual_backward_kernel, parts, kMaxBlock, stream, p, grads, group_size_for(p.width));
  if (status != cudaSuccess || !grads.partials) return status;
  return add_up_partials(grads.partials, parts, kMaxSummed, grads.vectors, stream);
}

}  // namespace fastpatch
