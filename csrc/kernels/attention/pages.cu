#include "common/launch.cuh"
#include "kernels/attention/pages.h"

namespace fastpatch {
namespace {

constexpr int kCopyThreads = 256;

// A thread copies 16 bytes of a key, and of its value. A block stays within one head of one row.
__global__ void __launch_bounds__(kCopyThreads) copy_pages_kernel(CopyPagesParams p, unsigned blocks_per_head) {
  const unsigned packs = p.head_size * p.element_bytes / sizeof(uint4), slab = blockIdx.x / blocks_per_head;
  const unsigned pack = blockIdx.x % blocks_per_head * kCopyThreads + threadIdx.x;
  const int batch = slab / p.heads, head = slab % p.heads, token = pack / packs;
  const int64_t* row = p.table.rows + batch * p.table.stride;
  const int position = int(row[0]) - p.tokens + token;
  if (token >= p.tokens || position < 0) return;

  const int64_t page = row[1 + position / kPageTokens];
  const auto in_page = [&](int64_t start) {
    return reinterpret_cast<uint4*>(page + start) + (head * kPageTokens + position % kPageTokens) * packs;
  };
  const auto in_tensor = [&](const HeadArray& x) {
    const int64_t offset = batch * x.batch_stride + head * x.head_stride + token * x.token_stride;
    return reinterpret_cast<uint4*>(static_cast<char*>(x.data) + offset * p.element_bytes);
  };
  uint4 *paged[2] = {in_page(p.key_start), in_page(p.value_start)},
        *dense[2] = {in_tensor(p.keys), in_tensor(p.values)};
  uint4 copied[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) copied[i] = (p.is_to_pages ? dense[i] : paged[i])[pack % packs];
#pragma unroll
  for (int i = 0; i < 2; ++i) (p.is_to_pages ? paged[i] : dense[i])[pack % packs] = copied[i];
}

}  // namespace

cudaError_t copy_pages(const CopyPagesParams& p, cudaStream_t stream) {
  const int64_t packs = int64_t(p.tokens) * p.head_size * p.element_bytes / sizeof(uint4);
  const unsigned blocks_per_head = ceil_div(packs, kCopyThreads);
  const unsigned blocks = grid_of(int64_t(p.batch) * p.heads * blocks_per_head);
  copy_pages_kernel<<<blocks, kCopyThreads, 0, stream>>>(p, blocks_per_head);
  return cudaGetLastError();
}

}  // namespace fastpatch
