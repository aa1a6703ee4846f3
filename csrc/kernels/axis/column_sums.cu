#include "kernels/axis/column_sums.cuh"

namespace fastpatch {
namespace {

using Walk = StripWalk<8, 5>;  // One batch holds a row of partial sums from each multiprocessor.

// With several parts, the one vector of `totals` has a row for each.
__global__ void __launch_bounds__(Walk::kBlockSize)
    column_sums_kernel(Array x, int64_t rows, int64_t stride, ColumnTotals totals, Walk walk) {
  __shared__ Columns shared[Walk::kBlockSize];
  const auto vector_of = [&](int column) {
    const int index = column / totals.width;
    return index == 0 ? totals.vectors[0] : index == 1 ? totals.vectors[1] : index == 2 ? totals.vectors[2] : Array{};
  };
  const bool is_active = bool(vector_of(walk.column()));
  await_earlier_kernels();

  Columns sums = {};
  for (int64_t first = walk.first_row(); first < rows; first += walk.step()) {
    PendingColumns pending[Walk::kRows];
#pragma unroll
    for (int k = 0; k < Walk::kRows; ++k) {
      const int64_t row = first + k * Walk::kThreadsDown;
      pending[k].fetch(x, row * stride + walk.column(), is_active && row < rows);
    }
#pragma unroll
    for (int k = 0; k < Walk::kRows; ++k) sums = sums + pending[k].as(x.dtype);
  }
  sum_down_block(sums, Walk::kThreadsAcross, shared, [&](int offset, float total) {
    const int column = walk.strip_start() + offset;
    if (const Array vector = vector_of(column)) {
      store_floats(vector, int64_t(walk.part()) * totals.width + column % totals.width, Floats<1>{total});
    }
  });
}

cudaError_t launch(Array x, int64_t rows, int64_t stride, const ColumnTotals& totals, Walk walk, cudaStream_t stream) {
  return launch_early(column_sums_kernel, walk.grid(), Walk::kBlockSize, stream, x, rows, stride, totals, walk);
}

}  // namespace

int column_sum_parts(int64_t rows, int width) {
  return rows <= 4 * Walk::kBatch ? 1 : Walk::parts_for(rows, width, 4);  // A few batches take less than a launch.
}

cudaError_t add_up_partials(float* partials, int parts, int count, const ColumnTotals& totals, cudaStream_t stream) {
  return launch({partials}, parts, count * totals.width, totals, Walk::of(count * totals.width, 1), stream);
}

cudaError_t column_sums(Array x, int64_t rows, int64_t stride, float* partials, int parts, Array out, int width,
                        cudaStream_t stream) {
  const Array first = parts == 1 ? out : Array{partials};
  const cudaError_t status = launch(x, rows, stride, {{first}, width}, Walk::of(width, parts), stream);
  return parts == 1 || status != cudaSuccess ? status : add_up_partials(partials, parts, 1, {{out}, width}, stream);
}

}  // namespace fastpatch
