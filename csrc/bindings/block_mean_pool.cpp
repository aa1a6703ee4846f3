#include "kernels/sparse/block_mean_pool.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::block_mean_pool_binding {
namespace {

PoolParams params(Tensor tokens, OptionalTensor mean, OptionalTensor mask, Tensor pooled, int64_t block_size) {
  return {array(tokens),          stride(tokens, 0), stride(tokens, 1), stride(tokens, 2), array(pooled),  array(mean),
          pointer<uint8_t>(mask), tokens.size(0),    tokens.size(1),    tokens.size(2),    tokens.size(3), block_size};
}

void forward(Tensor x, OptionalTensor mean, OptionalTensor mask, Tensor out, int64_t block_size) {
  launch_on_device_of(x, "block_mean_pool", [&](cudaStream_t stream) {
    return block_mean_pool(params(x, mean, mask, out, block_size), stream);
  });
}

void backward(Tensor grad_out, OptionalTensor mask, Tensor grad_x, int64_t block_size) {
  launch_on_device_of(grad_out, "block_mean_pool_backward", [&](cudaStream_t stream) {
    return block_mean_pool_backward(params(grad_x, {}, mask, grad_out, block_size), stream);
  });
}

}  // namespace
}  // namespace fastpatch::block_mean_pool_binding

FASTPATCH_EXPORT(block_mean_pool, fastpatch::block_mean_pool_binding::forward);
FASTPATCH_EXPORT(block_mean_pool_backward, fastpatch::block_mean_pool_binding::backward);
