// What the backward pass needs to know of each query, to compute its weights and their gradients again.
#pragma once

#include "kernels/attention/attention_texts.cuh"

namespace fastpatch {

// Of one head in a batch entry, or in the text with this `rounded_start`.
inline __device__ QueryStatistics* statistics_row(const AttentionBackwardParams& p, int batch, int head,
                                                  int rounded_start) {
  const int64_t tiles = p.texts.count ? p.texts.count : (p.queries + kTextTile - 1) / kTextTile;
  const int64_t row = p.texts.count ? head : int64_t(batch) * p.heads + head;
  return p.statistics + (row * tiles * kTextTile + rounded_start) / 2;
}

// Of the row or text of this block's tile.
template <class Walk, int kQueries>
__device__ QueryStatistics* statistics_row(const AttentionBackwardParams& p, int batch, int head) {
  return statistics_row(p, batch, head, Walk::kTexts ? TextTile<kQueries>::entry(p, blockIdx.x).rounded_start : 0);
}

// Finds them for this thread's two queries, and stores them in `row` too. Padding and queries that see no key get
// weights of zero.
template <class T, int kHeadSize, class Filter>
__device__ QueryStatistics find_statistics(const AttentionBackwardParams& p, const Filter& filter, int batch, int head,
                                           QueryStatistics* row) {
  QueryStatistics found;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = filter.first_query + lane_row() + 8 * half;
    const int64_t index = filter.first_log_sum(batch, head) + query;
    const T* out = head_start<T>(p.out, batch, head) + query * p.out.token_stride;
    const T* grad = head_start<T>(p.grad_out, batch, head) + query * p.grad_out.token_stride;
    const bool is_real = query < filter.queries();
    float mean = is_real && p.grad_log_sum_exp && lane_column() == 0 ? -p.grad_log_sum_exp[index] : 0.f;
    const float log_sum = is_real ? p.log_sum_exp[index] : -INFINITY;
#pragma unroll
    for (int pass = 0; pass < kHeadSize; pass += 32) {
      const int feature = pass + 4 * lane_column();
      const bool exists = is_real && feature < p.head_size;
      add_elements(mean, widen(load_if<8>(exists, out + feature)) * widen(load_if<8>(exists, grad + feature)));
    }
    mean = Group<>{4}.reduce_in_warp(mean, Sum{});
    found.log2_sum[half] = log_sum == -INFINITY ? INFINITY : log_sum * kLog2E;
    found.mean_grad[half] = log_sum == -INFINITY ? 0.f : mean;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = filter.first_query + lane_row() + 8 * half;
    if (lane_column()) continue;
    row[query / 2].log2_sum[query % 2] = found.log2_sum[half];
    row[query / 2].mean_grad[query % 2] = found.mean_grad[half];
  }
  return found;
}

}  // namespace fastpatch
