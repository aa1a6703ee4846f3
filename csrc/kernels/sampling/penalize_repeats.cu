// A block owns a slice of one row's vocabulary. It marks the tokens there that repeat, so each is penalised only once.
#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/sampling/penalize_repeats.h"

namespace fastpatch {
namespace {

constexpr int kBlock = 512, kOwnTokens = 8, kSlice = kBlock * kOwnTokens;

template <class T>
__global__ void __launch_bounds__(kBlock) penalize_repeats_kernel(RepeatParams p, int slices) {
  __shared__ int repeats[kSlice];
  const int64_t row = blockIdx.x / slices;
  const int first = blockIdx.x % slices * kSlice;
  for (int i = threadIdx.x; i < kSlice; i += kBlock) repeats[i] = 0;
  await_earlier_kernels();

  const T* scores = static_cast<const T*>(p.scores.data) + row * p.scores_stride;
  float own[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const int token = first + i * kBlock + threadIdx.x;
    own[i] = token < p.tokens ? float(scores[token]) : 0.f;
  }
  __syncthreads();

  const int64_t* ending = p.text + row * p.text_stride + p.length - (p.size - 1);
  const int64_t* group = p.ngrams + row / p.rows_per_group * p.group_stride;
  const int64_t start = p.starts && p.starts[row] > 0 ? p.starts[row] : 0;
  for (int64_t index = start + threadIdx.x; index < p.count; index += kBlock) {
    const int64_t* ngram = group + index * p.ngram_stride;
    const int64_t offset = ngram[(p.size - 1) * p.token_stride] - first;
    bool matches = offset >= 0 && offset < kSlice;
    for (int i = 0; matches && i < p.size - 1; ++i) matches = ngram[i * p.token_stride] == ending[i];
    if (matches) atomicOr(&repeats[offset], 1);
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const int offset = i * kBlock + threadIdx.x;
    const float lowered = p.bans ? -INFINITY : own[i] * (own[i] < 0.f ? p.penalty : p.inverse_penalty);
    if (first + offset < p.tokens) p.out[row * p.tokens + first + offset] = repeats[offset] ? lowered : own[i];
  }
}

}  // namespace

cudaError_t penalize_repeats(const RepeatParams& p, cudaStream_t stream) {
  const int slices = ceil_div(p.tokens, kSlice);
  return dispatch_float(p.scores.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return launch_early(penalize_repeats_kernel<T>, grid_of(int64_t(p.rows) * slices), kBlock, stream, p, slices);
  });
}

}  // namespace fastpatch
