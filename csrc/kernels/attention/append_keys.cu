#include "common/launch.cuh"
#include "kernels/attention/append_keys.h"

namespace fastpatch {
namespace {

constexpr int kAppendThreads = 256;

__host__ __device__ unsigned packs_of_a_head(const AppendedHeads& x) {
  return x.size * x.element_bytes / sizeof(uint4);
}

// A thread copies 16 bytes. The first `key_blocks` blocks take the keys, and the others the values.
__global__ void __launch_bounds__(kAppendThreads) append_keys_kernel(AppendKeysParams p, unsigned key_blocks) {
  const bool is_key = blockIdx.x < key_blocks;
  const AppendedHeads x = is_key ? p.keys : p.values;
  const unsigned pack = (blockIdx.x - (is_key ? 0 : key_blocks)) * kAppendThreads + threadIdx.x;
  const unsigned packs = packs_of_a_head(x), tokens = p.held_tokens + p.added_tokens;
  const int row = pack / packs, token = row % tokens, head = row / tokens % p.heads, batch = row / tokens / p.heads;
  if (batch >= p.batch) return;

  const bool is_held = token < p.held_tokens;
  const HeadArray from = is_held ? x.held : x.added;
  const int64_t offset = batch * from.batch_stride + head * from.head_stride +
                         (is_held ? token : token - p.held_tokens) * from.token_stride;
  const auto* source = reinterpret_cast<const uint4*>(static_cast<const char*>(from.data) + offset * x.element_bytes);
  static_cast<uint4*>(x.joined)[pack] = source[pack % packs];
}

}  // namespace

cudaError_t append_keys(const AppendKeysParams& p, cudaStream_t stream) {
  const int64_t rows = int64_t(p.batch) * p.heads * (p.held_tokens + p.added_tokens);
  const auto blocks_of = [&](const AppendedHeads& x) { return ceil_div(rows * packs_of_a_head(x), kAppendThreads); };
  const unsigned key_blocks = grid_of(blocks_of(p.keys));
  append_keys_kernel<<<grid_of(key_blocks + blocks_of(p.values)), kAppendThreads, 0, stream>>>(p, key_blocks);
  return cudaGetLastError();
}

}  // namespace fastpatch
