#include "kernels/attention/decode_attention.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::decode_attention_binding {
namespace {

int64_t splits(Tensor q, Tensor k) {
  const tvm::ffi::CUDADeviceGuard guard(q.device().device_id);
  return decode_attention_splits(q.size(0), q.size(1), k.size(1), k.size(2), q.size(3));
}

// `partial` is scratch space, [batch, heads, splits(q, k), head_size + 1].
void forward(Tensor q, Tensor k, Tensor v, Tensor key_mask, OptionalTensor bias, OptionalTensor lists, Tensor partial,
             Tensor out, double scale) {
  DecodeAttentionParams p;
  p.q = heads_of(q), p.k = heads_of(k), p.v = heads_of(v);
  p.out = pointer<void>(out);
  p.dtype = dtype_of(q);
  p.batch = q.size(0), p.heads = q.size(1), p.head_size = q.size(3);
  p.kv_heads = k.size(1), p.keys = k.size(2);
  p.scale = float(scale);
  p.key_mask = pointer<uint8_t>(key_mask), p.mask_stride = stride(key_mask, 0);
  p.bias = bias.has_value() ? heads_of(bias.value()) : HeadArray{};
  p.lists = lists_of(lists);
  p.splits = partial.size(2), p.partial = pointer<float>(partial);
  launch_on_device_of(q, "decode_attention", [&](cudaStream_t stream) { return decode_attention(p, stream); });
}

}  // namespace
}  // namespace fastpatch::decode_attention_binding

FASTPATCH_EXPORT(decode_attention, fastpatch::decode_attention_binding::forward);
FASTPATCH_EXPORT(decode_attention_splits, fastpatch::decode_attention_binding::splits);
