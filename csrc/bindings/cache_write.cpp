#include "kernels/attention/cache_write.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::cache_write_binding {
namespace {

void forward(Tensor keys, Tensor values, Tensor new_keys, Tensor new_values, Tensor position) {
  CacheWriteParams p;
  p.keys = heads_of(keys), p.values = heads_of(values);
  p.new_keys = heads_of(new_keys), p.new_values = heads_of(new_values);
  p.position = pointer<int64_t>(position);
  p.batch = keys.size(0), p.heads = keys.size(1), p.key_size = keys.size(3), p.value_size = values.size(3);
  p.dtype = dtype_of(keys);
  launch_on_device_of(keys, "cache_write", [&](cudaStream_t stream) { return cache_write(p, stream); });
}

}  // namespace
}  // namespace fastpatch::cache_write_binding

FASTPATCH_EXPORT(cache_write, fastpatch::cache_write_binding::forward);
