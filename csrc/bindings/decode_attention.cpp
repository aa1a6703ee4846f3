#include "kernels/attention/decode_attention.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::decode_attention_binding {
namespace {

DecodeAttentionParams planned(Tensor q, Tensor k, const OptionalTensor& pages, bool is_portable) {
  const tvm::ffi::CUDADeviceGuard guard(q.device().device_id);
  DecodeAttentionParams p = {};
  p.dtype = dtype_of(q);
  p.batch = q.size(0), p.heads = q.size(1), p.head_size = q.size(3);
  p.kv_heads = k.size(1), p.keys = k.size(2), p.rows_per_key = q.size(0) / k.size(0);
  if (pages.has_value()) p.pages = {pointer<int64_t>(pages), stride(pages.value(), 0)};
  p.plan = plan_decode_attention(p, is_portable);
  return p;
}

int64_t scratch_bytes(Tensor q, Tensor k, OptionalTensor pages, bool is_portable) {
  return decode_attention_scratch_bytes(planned(q, k, pages, is_portable));
}

HeadArray heads_if_any(const OptionalTensor& x) { return x.has_value() ? heads_of(x.value()) : HeadArray{}; }

HeadArray heads_in_a_page(Tensor x, int64_t start) {
  return {reinterpret_cast<void*>(start), 0, kPageTokens * x.size(3), x.size(3)};
}

// With `pages`, k and v give only their sizes, and start at these bytes of a page.
// The arguments from `new_k` on describe the new token, and those from `cos` on its rotation.
void forward(Tensor q, Tensor k, Tensor v, OptionalTensor key_mask, OptionalTensor bias, OptionalTensor sinks,
             OptionalTensor lists, OptionalTensor scratch, Tensor out, double scale, double softcap, bool is_settled,
             bool is_portable, OptionalTensor pages, int64_t key_start, int64_t value_start, OptionalTensor new_k,
             OptionalTensor new_v, OptionalTensor position, OptionalTensor cos, OptionalTensor sin,
             OptionalTensor q_weight, OptionalTensor k_weight, OptionalTensor q_out, OptionalTensor k_out,
             bool interleaved, bool normalizes, double eps, double offset, bool rounds) {
  DecodeAttentionParams p = planned(q, k, pages, is_portable);
  p.q = heads_of(q), p.k = heads_of(k), p.v = heads_of(v);
  if (pages.has_value()) p.k = heads_in_a_page(k, key_start), p.v = heads_in_a_page(v, value_start);
  p.out = pointer<void>(out), p.scratch = pointer<void>(scratch);
  p.scale = float(scale), p.softcap = float(softcap), p.is_settled = is_settled && !lists.has_value();
  if (key_mask.has_value()) p.key_mask = pointer<uint8_t>(key_mask), p.mask_stride = stride(key_mask.value(), 0);
  p.bias = heads_if_any(bias), p.sinks = pointer<void>(sinks), p.lists = lists_of(lists);
  p.token = {heads_if_any(new_k), heads_if_any(new_v), pointer<int64_t>(position)};
  if (cos.has_value()) {
    DecodeRotation& r = p.rotation;
    r.cos = pointer<void>(cos), r.sin = pointer<void>(sin);
    r.table_stride = stride(cos.value(), 0), r.rotated = cos.value().size(-1);
    r.interleaved = interleaved, r.normalizes = normalizes, r.rounds_before_weight = rounds;
    r.q_weight = pointer<void>(q_weight), r.k_weight = pointer<void>(k_weight);
    r.eps = float(eps), r.weight_offset = r.q_weight ? float(offset) : 1.f, r.per_feature = 1.f / p.head_size;
    r.q_out = pointer<void>(q_out), r.k_out = pointer<void>(k_out);
  }
  launch_on_device_of(q, "decode_attention", [&](cudaStream_t stream) { return decode_attention(p, stream); });
}

}  // namespace
}  // namespace fastpatch::decode_attention_binding

FASTPATCH_EXPORT(decode_attention, fastpatch::decode_attention_binding::forward);
FASTPATCH_EXPORT(decode_attention_scratch_bytes, fastpatch::decode_attention_binding::scratch_bytes);
