#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/attention/cache_write.h"

namespace fastpatch {
namespace {

// A block takes one head: its first warp the key, its second the value.
template <class T>
__global__ void __launch_bounds__(2 * kWarpSize) cache_write_kernel(CacheWriteParams p) {
  const bool is_key = threadIdx.x < kWarpSize;
  const HeadArray from = is_key ? p.new_keys : p.new_values, to = is_key ? p.keys : p.values;
  const int batch = blockIdx.x / p.heads, head = blockIdx.x % p.heads, size = is_key ? p.key_size : p.value_size;
  await_earlier_kernels();

  const T* source = static_cast<const T*>(from.data) + batch * from.batch_stride + head * from.head_stride;
  T* target =
      static_cast<T*>(to.data) + batch * to.batch_stride + head * to.head_stride + *p.position * to.token_stride;
  for (int i = threadIdx.x % kWarpSize * kPackSize<T>; i < size; i += kWarpSize * kPackSize<T>) {
    store(target + i, load<kPackSize<T>>(source + i));
  }
}

}  // namespace

cudaError_t cache_write(const CacheWriteParams& p, cudaStream_t stream) {
  const auto kernel = size_of(p.dtype) == 2 ? cache_write_kernel<uint16_t> : cache_write_kernel<uint32_t>;
  return launch_early(kernel, grid_of(int64_t(p.batch) * p.heads), 2 * kWarpSize, stream, p);
}

}  // namespace fastpatch
