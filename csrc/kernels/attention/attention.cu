#include "common/group.cuh"
#include "kernels/attention/attention.h"

namespace fastpatch {
namespace {

constexpr int kPackThreads = 512, kRowsAtOnce = 4;

// A block takes a group of rows. A warp takes 128 keys of a few rows at a time, to have many loads in flight.
__global__ void __launch_bounds__(kPackThreads) pack_mask_kernel(BoolMask mask, uint32_t* packed) {
  __shared__ int scratch[2][scratch_size(kPackThreads, 1)];
  const int groups = mask_groups(mask.rows), batch = blockIdx.x / groups, group = blockIdx.x % groups;
  const int first_row = group * kMaskGroup, rows = min(mask.rows - first_row, kMaskGroup);
  const int row_words = mask_row_words(mask.keys), lane = threadIdx.x % kWarpSize;
  const uint8_t* source = mask.data + batch * mask.batch_stride + first_row * mask.row_stride;
  packed += batch * mask_words(mask.rows, mask.keys);
  uint32_t* words = packed + mask_header_words(mask.rows) + int64_t(first_row) * row_words;
  await_earlier_kernels();

  int first = mask.keys, end = 0;
  const unsigned runs = (rows + kRowsAtOnce - 1) / kRowsAtOnce;
  for (unsigned item = threadIdx.x / kWarpSize; item < runs * (row_words / 4); item += kPackThreads / kWarpSize) {
    const int row = item % runs * kRowsAtOnce, chunk = item / runs, key = chunk * 128 + lane / 2 * 8 + lane % 2;
    uint8_t seen[4 * kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < 4 * kRowsAtOnce; ++i) {
      const bool exists = row + i / 4 < rows && key + i % 4 * 2 < mask.keys;
      seen[i] = exists ? source[(row + i / 4) * mask.row_stride + key + i % 4 * 2] : 0;
    }
    uint32_t own = 0, any = 0;
#pragma unroll
    for (int i = 0; i < 4 * kRowsAtOnce; ++i) {
      const uint32_t word = __ballot_sync(~0u, seen[i]);
      if (lane == i) own = word;
      any |= word;
    }
    if (lane < 4 * kRowsAtOnce && row + lane / 4 < rows)
      words[int64_t(row + lane / 4) * row_words + chunk * 4 + lane % 4] = own;
    if (any >> lane & 1) first = min(first, key & ~7), end = max(end, min((key | 7) + 1, mask.keys));
  }
  const Group<> block{kPackThreads};
  first = block.all_reduce(first, Min{}, scratch[0]);
  end = block.all_reduce(end, Max{}, scratch[1]);
  if (threadIdx.x == 0) packed[2 * group] = first, packed[2 * group + 1] = end;
}

}  // namespace

cudaError_t pack_mask(const BoolMask& mask, uint32_t* packed, cudaStream_t stream) {
  return launch_early(pack_mask_kernel, grid_of(int64_t(mask.batch) * mask_groups(mask.rows)), kPackThreads, stream,
                      mask, packed);
}

cudaError_t attention(AttentionParams params, bool portable, cudaStream_t stream) {
  const int64_t head_bytes = int64_t(params.keys) * params.head_size * 2 * size_of(params.dtype);
  const int64_t cached = std::max<int64_t>(device_attribute(cudaDevAttrL2CacheSize) * 3 / 4 / head_bytes, 1);
  // Of equal size: a small last one would start its longest tiles too late.
  const int64_t kv_heads = int64_t(params.kv_heads) * params.batch,
                each = ceil_div(kv_heads, ceil_div(kv_heads, cached));
  params.section_heads = params.causal ? each * (params.heads / params.kv_heads) : 1;
#ifdef FASTPATCH_HAS_SM90A
  const bool is_half = params.dtype != DType::kFloat32;
  if (!portable && !params.seed && is_half && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9)
    return attention_wgmma(params, stream);
#endif
  return attention_mma(params, stream);
}

}  // namespace fastpatch
