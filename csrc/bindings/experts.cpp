#include "kernels/linear/experts.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::experts_binding {
namespace {

void products(Tensor x, Tensor index, bool index_is_old, Tensor weight, bool transposed, OptionalTensor bias,
              Tensor out, OptionalTensor upcoming, OptionalTensor weights, OptionalTensor residual,
              OptionalTensor total, OptionalTensor gated, bool interleaved, int activation, float sharpness,
              float limit, float activated_limit, float low, float high, float offset) {
  ExpertParams p = {array(x), int(index.numel()), int(index.size(1)), int(index.numel() / x.size(0))};
  p.index = pointer<int64_t>(index), p.index_is_old = index_is_old;
  p.weight = pointer<void>(weight), p.transposed = transposed, p.bias = pointer<void>(bias), p.out = pointer<void>(out);
  p.experts = weight.size(0), p.inputs = x.size(1), p.outputs = out.size(1);
  p.gate = {
      pointer<void>(gated), interleaved, Activation(activation), sharpness, limit, activated_limit, low, high, offset};
  p.sum = {array(weights), pointer<void>(residual), pointer<void>(total)};
  p.upcoming = pointer<char>(upcoming);
  if (p.upcoming) p.upcoming_pitch = upcoming.value().numel() / p.experts * size_of(p.x.dtype);
  launch_on_device_of(x, "expert_products", [&](cudaStream_t stream) { return expert_products(p, stream); });
}

}  // namespace
}  // namespace fastpatch::experts_binding

FASTPATCH_EXPORT(expert_products, fastpatch::experts_binding::products);
