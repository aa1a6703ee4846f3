#include "kernels/attention.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

int64_t mask_words(int keys) { return key_mask_words(keys); }

// `out` is [batch, queries, heads, head_size]. `packed_mask` is scratch space, [batch, mask_words(keys)].
void forward(Tensor q, Tensor k, Tensor v, OptionalTensor key_mask, OptionalTensor packed_mask, OptionalTensor bias,
             OptionalTensor lists, Tensor out, Tensor log_sum_exp, double scale, bool causal, bool portable) {
  AttentionParams p;
  p.q = heads_of(q), p.k = heads_of(k), p.v = heads_of(v);
  p.out = {pointer<void>(out), stride(out, 0), stride(out, 2), stride(out, 1)};
  p.dtype = dtype_of(q);
  p.log_sum_exp = pointer<float>(log_sum_exp);
  p.batch = q.size(0), p.heads = q.size(1), p.queries = q.size(2), p.head_size = q.size(3);
  p.kv_heads = k.size(1), p.keys = k.size(2);
  p.scale = float(scale);
  p.causal = causal;
  p.key_mask = pointer<uint32_t>(packed_mask);
  p.lists = lists_of(lists);
  p.bias = array(bias);
  p.bias_radius = bias.has_value() ? bias.value().size(1) / 2 : 0;
  launch_beside(q, "attention", [&](cudaStream_t stream) {
    const cudaError_t status =
        p.key_mask ? pack_key_mask(pointer<uint8_t>(key_mask), pointer<uint32_t>(packed_mask), p.batch, p.keys, stream)
                   : cudaSuccess;
    return status == cudaSuccess ? attention(p, portable, stream) : status;
  });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attention, fastpatch::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(attention_mask_words, fastpatch::mask_words);
