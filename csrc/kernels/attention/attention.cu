#include "common/group.cuh"
#include "kernels/attention/attention.h"

namespace fastpatch {
namespace {

__global__ void __launch_bounds__(kMaxBlockSize) pack_key_mask_kernel(const uint8_t* mask, uint32_t* packed, int keys) {
  __shared__ int scratch[2][scratch_size(kMaxBlockSize, 1)];
  mask += int64_t(blockIdx.x) * keys;
  packed += int64_t(blockIdx.x) * key_mask_words(keys);

  int first = keys, end = 0;
  for (int key = threadIdx.x; key < (key_mask_words(keys) - kKeyMaskHeader) * kWarpSize; key += kMaxBlockSize) {
    const bool real = key < keys && mask[key];
    const uint32_t word = __ballot_sync(~0u, real);
    if (key % kWarpSize == 0) packed[kKeyMaskHeader + key / kWarpSize] = word;
    if (real) first = min(first, key), end = key + 1;
  }
  const Group<> block{kMaxBlockSize};
  first = block.all_reduce(first, Min{}, scratch[0]);
  end = block.all_reduce(end, Max{}, scratch[1]);
  if (threadIdx.x == 0) packed[0] = first, packed[1] = end;
}

}  // namespace

cudaError_t pack_key_mask(const uint8_t* mask, uint32_t* packed, int batch, int keys, cudaStream_t stream) {
  pack_key_mask_kernel<<<batch, kMaxBlockSize, 0, stream>>>(mask, packed, keys);
  return cudaGetLastError();
}

cudaError_t attention(AttentionParams params, bool portable, cudaStream_t stream) {
  const int64_t head_bytes = int64_t(params.keys) * params.head_size * 4;
  const int64_t cached = std::max<int64_t>(device_attribute(cudaDevAttrL2CacheSize) * 3 / 4 / head_bytes, 1);
  // Of equal size: a small last one would start its longest tiles too late.
  const int64_t kv_heads = int64_t(params.kv_heads) * params.batch,
                each = ceil_div(kv_heads, ceil_div(kv_heads, cached));
  params.section_heads = params.causal ? each * (params.heads / params.kv_heads) : 1;
#ifdef FASTPATCH_HAS_SM90A
  if (!portable && !params.seed && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9)
    return attention_wgmma(params, stream);
#endif
  return attention_mma(params, stream);
}

}  // namespace fastpatch
