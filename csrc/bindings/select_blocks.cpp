#include "kernels/sparse/select_blocks.h"

#include "bindings/export.h"
#include "bindings/tensors.h"
#include "kernels/attention/attention.h"

namespace fastpatch::select_blocks_binding {
namespace {

SelectionParams common(Tensor q, Tensor summaries, Tensor lists, const OptionalTensor& tally, double scale,
                       double threshold, double max_density) {
  SelectionParams p = {heads_of(q), heads_of(summaries), dtype_of(q)};
  p.batch = q.size(0), p.heads = q.size(1), p.kv_heads = summaries.size(1), p.head_size = q.size(3);
  p.scale = float(scale), p.threshold = float(threshold), p.max_density = float(max_density);
  p.lists = lists_of(lists), p.tally = pointer<int64_t>(tally);
  return p;
}

// `packed_mask` is scratch space, [batch, attention_mask_words(1, keys)].
void for_prefill(Tensor q_means, Tensor summaries, OptionalTensor key_mask, OptionalTensor packed_mask, Tensor lists,
                 OptionalTensor tally, int queries, int keys, bool causal, double scale, double threshold,
                 double max_density) {
  SelectionParams p = common(q_means, summaries, lists, tally, scale, threshold, max_density);
  p.queries = queries, p.keys = keys, p.causal = causal, p.packed_mask = pointer<uint32_t>(packed_mask);
  launch_on_device_of(q_means, "select_for_prefill", [&](cudaStream_t stream) {
    cudaError_t status = cudaSuccess;
    if (p.packed_mask)
      status =
          pack_mask({pointer<uint8_t>(key_mask), keys, 0, p.batch, 1, keys}, pointer<uint32_t>(packed_mask), stream);
    if (status == cudaSuccess) status = score_for_prefill(p, stream);
    return status == cudaSuccess ? select_blocks(p, stream) : status;
  });
}

void for_decode(Tensor q, Tensor k, Tensor key_mask, Tensor summaries, Tensor scores, Tensor lists, Tensor position,
                OptionalTensor dense_until, OptionalTensor tally, int fewest_keys, double scale, double threshold,
                double max_density) {
  SelectionParams p = common(q, summaries, lists, tally, scale, threshold, max_density);
  p.queries = 1, p.keys = k.size(2), p.k = heads_of(k);
  p.key_mask = pointer<uint8_t>(key_mask), p.mask_stride = stride(key_mask, 0);
  p.position = pointer<int64_t>(position), p.fewest_keys = fewest_keys, p.scores = pointer<float>(scores);
  p.dense_until = pointer<int64_t>(dense_until);
  launch_on_device_of(q, "select_for_decode", [&](cudaStream_t stream) {
    const cudaError_t status = score_for_decode(p, stream);
    return status == cudaSuccess ? select_blocks(p, stream) : status;
  });
}

}  // namespace
}  // namespace fastpatch::select_blocks_binding

FASTPATCH_EXPORT(select_for_prefill, fastpatch::select_blocks_binding::for_prefill);
FASTPATCH_EXPORT(select_for_decode, fastpatch::select_blocks_binding::for_decode);
