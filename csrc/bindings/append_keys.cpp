#include "kernels/attention/append_keys.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::append_keys_binding {
namespace {

AppendedHeads appended(Tensor added, OptionalTensor held, Tensor joined) {
  return {held.has_value() ? heads_of(held.value()) : HeadArray{}, heads_of(added), pointer<void>(joined),
          int(added.size(3)), int(size_of(dtype_of(added)))};
}

void forward(Tensor new_keys, Tensor new_values, OptionalTensor held_keys, OptionalTensor held_values, Tensor keys,
             Tensor values) {
  AppendKeysParams p;
  p.keys = appended(new_keys, held_keys, keys), p.values = appended(new_values, held_values, values);
  p.batch = keys.size(0), p.heads = keys.size(1);
  p.added_tokens = new_keys.size(2), p.held_tokens = keys.size(2) - p.added_tokens;
  launch_on_device_of(keys, "append_keys", [&](cudaStream_t stream) { return append_keys(p, stream); });
}

}  // namespace
}  // namespace fastpatch::append_keys_binding

FASTPATCH_EXPORT(append_keys, fastpatch::append_keys_binding::forward);
