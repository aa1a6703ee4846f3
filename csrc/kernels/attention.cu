#include "kernels/attention.h"

#include "common/group.cuh"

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

cudaError_t attention(const AttentionParams& params, bool portable, cudaStream_t stream) {
#ifdef FASTPATCH_HAS_SM90A
  if (!portable && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9) return attention_wgmma(params, stream);
#endif
  return attention_mma(params, stream);
}

}  // namespace fastpatch
