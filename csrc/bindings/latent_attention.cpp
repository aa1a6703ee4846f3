#include "kernels/attention/latent_attention.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::latent_attention_binding {
namespace {

void forward(Tensor q_latent, Tensor q_rotary, Tensor latents, Tensor rotary_keys, OptionalTensor key_mask,
             Tensor partials, Tensor log_sums, Tensor out, double scale) {
  LatentAttentionParams p;
  p.queries = {heads_of(q_latent), heads_of(q_rotary)}, p.keys = {heads_of(latents), heads_of(rotary_keys)};
  p.key_mask = pointer<bool>(key_mask), p.mask_stride = key_mask.has_value() ? stride(key_mask.value(), 0) : 0;
  p.partials = pointer<float>(partials), p.log_sums = pointer<float>(log_sums), p.out = pointer<void>(out);
  p.batch = q_latent.size(0), p.heads = q_latent.size(2), p.key_count = latents.size(2);
  p.latent_size = latents.size(3), p.rotary_size = rotary_keys.size(3), p.splits = log_sums.size(2);
  p.scale = scale, p.dtype = dtype_of(out);
  launch_on_device_of(out, "latent_attention", [&](cudaStream_t stream) { return latent_attention(p, stream); });
}

}  // namespace
}  // namespace fastpatch::latent_attention_binding

FASTPATCH_EXPORT(latent_attention, fastpatch::latent_attention_binding::forward);
