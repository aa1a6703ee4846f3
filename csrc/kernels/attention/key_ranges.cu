#include "common/group.cuh"
#include "kernels/attention/key_ranges.h"

namespace fastpatch {
namespace {

constexpr int kRangeThreads = 256, kRangeWarps = kRangeThreads / kWarpSize;

// A warp takes one token's row of the mask.
__global__ void __launch_bounds__(kRangeThreads) key_ranges_kernel(KeyRangesParams p) {
  const int token = blockIdx.x * kRangeWarps + threadIdx.x / kWarpSize;
  if (token >= p.tokens) return;
  const int place = p.places[token], batch = place / p.mask.keys;
  const uint8_t* row = p.mask.data + batch * p.mask.batch_stride + place % p.mask.keys * p.mask.row_stride;
  const int* ranks = p.ranks + int64_t(batch) * p.mask.keys;

  int first = p.tokens, last = -1, count = 0;
#pragma unroll 8
  for (int key = threadIdx.x % kWarpSize; key < p.mask.keys; key += kWarpSize) {
    const int rank = ranks[key];
    if (row[key]) first = min(first, rank), last = max(last, rank), ++count;
  }
  const Group<> warp{kWarpSize};
  first = warp.reduce_in_warp(first, Min{}), last = warp.reduce_in_warp(last, Max{});
  count = warp.reduce_in_warp(count, Sum{});
  const bool is_range = first >= 0 && count == last + 1 - first;
  if (threadIdx.x % kWarpSize == 0) p.ranges[token] = is_range ? KeyRange{first, last + 1} : KeyRange{};
}

}  // namespace

cudaError_t key_ranges(const KeyRangesParams& p, cudaStream_t stream) {
  key_ranges_kernel<<<grid_of(ceil_div(p.tokens, kRangeWarps)), kRangeThreads, 0, stream>>>(p);
  return cudaGetLastError();
}

}  // namespace fastpatch
