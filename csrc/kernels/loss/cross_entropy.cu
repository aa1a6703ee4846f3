#include "common/fast_math.cuh"
#include "common/group.cuh"
#include "kernels/loss/cross_entropy.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

template <class T>
__device__ const T* own_row(const LogitRows& p) {
  return static_cast<const T*>(p.logits.data) + blockIdx.x * p.stride;
}

// A block takes a row. Calls visit(column, the pack of logits from there on, its place in `out`), padded with -inf.
template <class T, class Visitor>
__device__ void for_own_packs(const LogitRows& p, Visitor visit) {
  constexpr int N = kPackSize<T>, kStep = kThreads * N;
  const T* row = own_row<T>(p);
  T* out = static_cast<T*>(p.out) + blockIdx.x * p.out_stride;
  int first = threadIdx.x * N;
  if (reinterpret_cast<uintptr_t>(row) % 16 == 0) {
    for (; first + (kInFlight - 1) * kStep + N <= p.columns; first += kInFlight * kStep) {
      Pack<T, N> packs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) packs[i] = load_if<N>(true, row + first + i * kStep);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) visit(first + i * kStep, packs[i], out + first + i * kStep);
    }
  }
  for (; first < p.columns; first += kStep) visit(first, load_within<N>(row, first, p.columns, -INFINITY), out + first);
}

// Of the block's target, or -1 if that is out of range.
__device__ int target_column(const LogitRows& p) {
  const int64_t column = p.target[blockIdx.x];
  return column >= 0 && column < p.columns ? column : -1;
}

template <class T>
__global__ void __launch_bounds__(kThreads) summarize_logits_kernel(const LogitRows p) {
  __shared__ float scratch[2][scratch_size(kThreads, 1)];
  float peak = std::numeric_limits<float>::lowest(), sum = 0.f;  // finite, so that a logit of -inf adds 0
  for_own_packs<T>(p, [&](int, const auto& pack, T* out) {
    if (p.out) store(out, pack);
    const auto logits = widen(pack);
    const float before = peak;
#pragma unroll
    for (float logit : logits.values) peak = fmaxf(peak, logit);
    sum *= fast_exp2((before - peak) * kLog2E);
#pragma unroll
    for (float logit : logits.values) sum += fast_exp2((logit - peak) * kLog2E);
  });
  const Group<> block{kThreads};
  const float highest = block.all_reduce(peak, Max{}, scratch[0]);
  sum = block.all_reduce(sum * __expf(peak - highest), Sum{}, scratch[1]);
  if (threadIdx.x == 0) {
    const int64_t row = blockIdx.x, column = target_column(p);
    p.summary[row] = highest, p.summary[p.rows + row] = sum;
    p.summary[2 * p.rows + row] = (column >= 0 ? float(own_row<T>(p)[column]) : 0.f) - highest - logf(sum);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    logit_gradient_kernel(const LogitRows p, const float* scales, int64_t scale_stride) {
  const int64_t row = blockIdx.x;
  const int target = target_column(p);
  const float peak = p.summary[row], inverse_sum = 1.f / p.summary[p.rows + row], scale = scales[row * scale_stride];
  for_own_packs<T>(p, [&](int column, const auto& pack, T* out) {
    auto values = widen(pack);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i)
      values[i] = fmaf(-fast_exp2((values[i] - peak) * kLog2E), inverse_sum, column + i == target ? 1.f : 0.f);
    store(out, narrow<T>(values * scale));
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) scale_gradient_kernel(T* x, int64_t count, const float* scale) {
  const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kPackSize<T>;
  if (first < count) store(x + first, narrow<T>(widen(load<kPackSize<T>>(x + first)) * *scale));
}

}  // namespace

cudaError_t summarize_logits(const LogitRows& p, cudaStream_t stream) {
  return dispatch_float(p.logits.dtype, [&](auto tag) {
    summarize_logits_kernel<typename decltype(tag)::type><<<grid_of(p.rows), kThreads, 0, stream>>>(p);
    return cudaGetLastError();
  });
}

cudaError_t logit_gradient(const LogitRows& p, const float* scales, int64_t scale_stride, cudaStream_t stream) {
  return dispatch_float(p.logits.dtype, [&](auto tag) {
    logit_gradient_kernel<typename decltype(tag)::type>
        <<<grid_of(p.rows), kThreads, 0, stream>>>(p, scales, scale_stride);
    return cudaGetLastError();
  });
}

cudaError_t scale_gradient(Array x, int64_t count, const float* scale, cudaStream_t stream) {
  return dispatch_float(x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    scale_gradient_kernel<<<grid_of(ceil_div(count, kThreads * kPackSize<T>)), kThreads, 0, stream>>>(
        static_cast<T*>(x.data), count, scale);
    return cudaGetLastError();
  });
}

}  // namespace fastpatch
