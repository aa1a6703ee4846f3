#include "common/group.cuh"
#include "kernels/loss/cross_entropy.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 128, kInFlight = 4;

// A block takes a row. Calls visit(column, the N logits from there on).
template <class T, int N, class Visitor>
__device__ void for_own_packs(const LogitColumns& p, Visitor visit) {
  const T* row = static_cast<const T*>(p.logits.data) + int64_t(blockIdx.x) * p.columns;
  for (int first = threadIdx.x * N; first < p.columns; first += kInFlight * kThreads * N) {
    Pack<T, N> packs[kInFlight];
#pragma unroll
    for (int i = 0, column = first; i < kInFlight; ++i, column += kThreads * N) {
      packs[i] = load_if<N>(column < p.columns, row + column);
    }
#pragma unroll
    for (int i = 0, column = first; i < kInFlight; ++i, column += kThreads * N) {
      if (column < p.columns) visit(column, widen(packs[i]));
    }
  }
}

// Of the block's target among these columns, or -1.
__device__ int target_column(const LogitColumns& p) {
  const int64_t column = p.target[blockIdx.x] - p.first_column;
  return column >= 0 && column < p.columns ? column : -1;
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) summarize_logits_kernel(const LogitColumns p, float* summary) {
  __shared__ float scratch[2][scratch_size(kThreads, 1)];
  float peak = std::numeric_limits<float>::lowest(), sum = 0.f;  // finite, so that a logit of -inf adds 0
  for_own_packs<T, N>(p, [&](int, const Floats<N>& logits) {
    const float before = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) peak = fmaxf(peak, logits[i]);
    sum *= __expf(before - peak);
#pragma unroll
    for (int i = 0; i < N; ++i) sum += __expf(logits[i] - peak);
  });
  const Group<> block{kThreads};
  const float highest = block.all_reduce(peak, Max{}, scratch[0]);
  sum = block.all_reduce(sum * __expf(peak - highest), Sum{}, scratch[1]);
  if (threadIdx.x == 0) {
    const int64_t row = blockIdx.x, column = target_column(p);
    const T* logits = static_cast<const T*>(p.logits.data) + row * p.columns;
    summary[row] = highest, summary[p.rows + row] = sum;
    summary[2 * p.rows + row] = column >= 0 ? float(logits[column]) : 0.f;
  }
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads)
    logit_gradient_kernel(const LogitColumns p, const float* whole, const float* scale_at, T* grad) {
  const int64_t row = blockIdx.x;
  const int target = target_column(p);
  const float peak = whole[row], inverse_sum = 1.f / whole[p.rows + row], scale = *scale_at;
  for_own_packs<T, N>(p, [&](int column, Floats<N> values) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = fmaf(__expf(values[i] - peak), inverse_sum, column + i == target ? -1.f : 0.f);
    store(grad + row * p.columns + column, narrow<T>(values * scale));
  });
}

// Calls visit(type tag, the elements in one access).
template <class Visitor>
cudaError_t dispatch_packs(const LogitColumns& p, Visitor visit) {
  return dispatch_float(p.logits.dtype, [&](auto tag) {
    constexpr int kWidest = kPackSize<typename decltype(tag)::type>;
    return dispatch_value<1, kWidest>(is_vectorizable(p.logits, int64_t(p.columns)) ? kWidest : 1,
                                      [&](auto size) { return visit(tag, size); });
  });
}

}  // namespace

cudaError_t summarize_logits(const LogitColumns& p, float* summary, cudaStream_t stream) {
  return dispatch_packs(p, [&](auto tag, auto size) {
    using T = typename decltype(tag)::type;
    summarize_logits_kernel<T, decltype(size)::value><<<grid_of(p.rows), kThreads, 0, stream>>>(p, summary);
    return cudaGetLastError();
  });
}

cudaError_t logit_gradient(const LogitColumns& p, const float* whole, const float* scale, void* grad,
                           cudaStream_t stream) {
  return dispatch_packs(p, [&](auto tag, auto size) {
    using T = typename decltype(tag)::type;
    logit_gradient_kernel<T, decltype(size)::value>
        <<<grid_of(p.rows), kThreads, 0, stream>>>(p, whole, scale, static_cast<T*>(grad));
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
