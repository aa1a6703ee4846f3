#include "kernels/attention/attention.h"

#include "bindings/export.h"
#include "bindings/tensors.h"
#include "kernels/attention/key_ranges.h"

namespace fastpatch::attention_binding {
namespace {

// Of a [batch, length, heads, head_size] tensor.
HeadArray tokens_of(Tensor x) { return {pointer<void>(x), stride(x, 0), stride(x, 2), stride(x, 1)}; }

AttentionParams params_of(Tensor q, Tensor k, Tensor v, OptionalTensor packed_mask, OptionalTensor bias,
                          OptionalTensor seed, Tensor out, Tensor log_sum_exp, double scale, bool causal,
                          int dropped_levels) {
  AttentionParams p;
  p.q = heads_of(q), p.k = heads_of(k), p.v = heads_of(v), p.out = tokens_of(out);
  p.dtype = dtype_of(q);
  p.log_sum_exp = pointer<float>(log_sum_exp);
  p.batch = q.size(0), p.heads = q.size(1), p.queries = q.size(2), p.head_size = q.size(3);
  p.kv_heads = k.size(1), p.keys = k.size(2);
  p.scale = float(scale);
  p.causal = causal;
  p.mask = pointer<uint32_t>(packed_mask);
  p.bias = array(bias);
  p.bias_radius = bias.has_value() ? bias.value().size(1) / 2 : 0;
  p.seed = pointer<int64_t>(seed), p.dropped_levels = dropped_levels;
  return p;
}

// The mask is [batch, keys] or [batch, queries, keys], with dense rows.
BoolMask bool_mask(Tensor mask) {
  const int batch = mask.size(0), rows = mask.ndim() == 3 ? mask.size(1) : 1, keys = mask.size(mask.ndim() - 1);
  return {pointer<uint8_t>(mask), stride(mask, 0), stride(mask, 1), batch, rows, keys};
}

void pack_alone(Tensor mask, Tensor packed) {
  launch_on_device_of(mask, "pack_mask", [&](cudaStream_t stream) {
    return pack_mask(bool_mask(mask), pointer<uint32_t>(packed), stream);
  });
}

// Without a `key_mask`, any packed mask has been filled before, with a row for each query.
cudaError_t pack(AttentionParams& p, OptionalTensor key_mask, cudaStream_t stream) {
  if (!key_mask.has_value()) {
    p.mask_rows = p.queries;
    return cudaSuccess;
  }
  BoolMask mask = bool_mask(key_mask.value());
  mask.batch = p.batch, mask.keys = p.keys, p.mask_rows = mask.rows;
  return pack_mask(mask, const_cast<uint32_t*>(p.mask), stream);
}

void find_ranges(Tensor mask, Tensor places, Tensor ranks, Tensor ranges) {
  const KeyRangesParams p{bool_mask(mask), pointer<int>(places), pointer<int>(ranks), int(ranges.size(0)),
                          pointer<KeyRange>(ranges)};
  launch_on_device_of(mask, "key_ranges", [&](cudaStream_t stream) { return key_ranges(p, stream); });
}

// If there are texts, each is a batch entry of these arrays from then on, whose index is its first token.
Texts texts_of(OptionalTensor ranges, OptionalTensor tiles, std::initializer_list<HeadArray*> arrays) {
  if (!tiles.has_value()) return {};
  for (HeadArray* array : arrays) array->batch_stride = array->token_stride;
  return {pointer<KeyRange>(ranges), pointer<TextTileEntry>(tiles), int(tiles.value().size(0))};
}

// `out` is [batch, queries, heads, head_size]. `packed_mask` is [batch, mask_words(rows, keys)].
void forward(Tensor q, Tensor k, Tensor v, OptionalTensor key_mask, OptionalTensor packed_mask, OptionalTensor bias,
             OptionalTensor seed, Tensor out, Tensor log_sum_exp, double scale, bool causal, int dropped_levels,
             OptionalTensor lists, OptionalTensor tile_counter, bool portable, OptionalTensor ranges,
             OptionalTensor tiles) {
  AttentionParams p = params_of(q, k, v, packed_mask, bias, seed, out, log_sum_exp, scale, causal, dropped_levels);
  p.lists = lists_of(lists), p.tile_counter = pointer<unsigned>(tile_counter);
  p.texts = texts_of(ranges, tiles, {&p.q, &p.k, &p.v, &p.out});
  launch_on_device_of(q, "attention", [&](cudaStream_t stream) {
    const cudaError_t status = pack(p, key_mask, stream);
    return status == cudaSuccess ? attention(p, portable, stream) : status;
  });
}

// Each gradient has the axes of what it belongs to. `scratch` has 32-bit words: four for a counter, then the
// statistics, and from `transposed_at` on the transposed mask or ranges.
void backward(Tensor q, Tensor k, Tensor v, OptionalTensor key_mask, OptionalTensor packed_mask, OptionalTensor bias,
              OptionalTensor seed, Tensor out, Tensor log_sum_exp, double scale, bool causal, int dropped_levels,
              Tensor grad_out, OptionalTensor grad_log_sum_exp, Tensor scratch, int64_t transposed_at, Tensor grad_q,
              Tensor grad_k, Tensor grad_v, OptionalTensor grad_bias, bool on_wgmma, OptionalTensor ranges,
              OptionalTensor tiles) {
  AttentionBackwardParams p{
      params_of(q, k, v, packed_mask, bias, seed, out, log_sum_exp, scale, causal, dropped_levels)};
  p.grad_out = tokens_of(grad_out), p.grad_log_sum_exp = pointer<float>(grad_log_sum_exp);
  p.tile_counter = pointer<unsigned>(scratch), p.transposed = p.tile_counter + transposed_at;
  p.statistics = pointer<QueryStatistics>(scratch) + 1;
  p.grad_q = heads_of(grad_q), p.grad_k = heads_of(grad_k), p.grad_v = heads_of(grad_v);
  p.grad_kv_heads = grad_k.size(1), p.grad_bias = pointer<float>(grad_bias);
  p.texts = texts_of(ranges, tiles, {&p.q, &p.k, &p.v, &p.out, &p.grad_out, &p.grad_q, &p.grad_k, &p.grad_v});
  launch_on_device_of(q, "attention_backward", [&](cudaStream_t stream) {
    const cudaError_t status = pack(p, key_mask, stream);
    if (status != cudaSuccess) return status;
    return on_wgmma ? attention_backward_wgmma(p, stream) : attention_backward_mma(p, stream);
  });
}

}  // namespace
}  // namespace fastpatch::attention_binding

FASTPATCH_EXPORT(attention, fastpatch::attention_binding::forward);
FASTPATCH_EXPORT(attention_backward, fastpatch::attention_binding::backward);
FASTPATCH_EXPORT(key_ranges, fastpatch::attention_binding::find_ranges);
FASTPATCH_EXPORT(pack_mask, fastpatch::attention_binding::pack_alone);
