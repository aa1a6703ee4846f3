#include "kernels/attention/rope.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::rope_binding {
namespace {

// `x` is [batch, length, heads, head_size], dense within a token and evenly strided over tokens.
RopeOperand operand(Tensor x, const OptionalTensor& weight, Tensor out, RopeNorm norm) {
  const int width = x.size(3) * (norm == RopeNorm::kAllHeads ? x.size(2) : 1);
  return {array(x), stride(x, x.size(1) > 1 ? 1 : 0), array(out), array(weight), int(x.size(2)), 1.f / width};
}

void rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, OptionalTensor q_weight, OptionalTensor k_weight, Tensor q_out,
            Tensor k_out, bool interleaved, bool transposed, int norm, double eps, double weight_offset,
            bool rounds_before_weight) {
  RopeParams p;
  p.norm = RopeNorm(norm);
  p.q = operand(q, q_weight, q_out, p.norm), p.k = operand(k, k_weight, k_out, p.norm);
  p.cos = array(cos), p.sin = array(sin);
  p.tokens = q.size(0) * q.size(1), p.table_rows = cos.size(0) * cos.size(1);
  p.head_size = q.size(3), p.rotated = cos.size(2);
  p.interleaved = interleaved, p.transposed = transposed;
  p.eps = float(eps), p.weight_offset = q_weight.has_value() ? float(weight_offset) : 1.f;
  p.rounds_before_weight = rounds_before_weight;
  launch_on_device_of(q, "rope", [&](cudaStream_t stream) { return rope(p, stream); });
}

}  // namespace
}  // namespace fastpatch::rope_binding

FASTPATCH_EXPORT(rope, fastpatch::rope_binding::rotate);
