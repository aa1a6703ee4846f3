#include "kernels/pointwise/chain.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::chain_binding {
namespace {

// Axes are matched from the last one, as in broadcasting.
ChainOperand operand_of(Tensor x) {
  ChainOperand operand = {array(x), {}, int(x.size(-1))};
  for (int axis = 0; axis + 1 < x.ndim(); ++axis) operand.strides[kChainAxes + 1 - x.ndim() + axis] = stride(x, axis);
  return operand;
}

void forward(Tensor x, OptionalTensor a, OptionalTensor b, OptionalTensor c, OptionalTensor d, OptionalTensor e,
             OptionalTensor f, Tensor out, OptionalTensor kept, int64_t steps, double eps) {
  ChainParams p = {operand_of(x), {}, operand_of(out), {}, {1, 1, 1}, uint64_t(steps), float(eps)};
  if (kept.has_value()) p.kept = operand_of(kept.value());
  int count = 0;
  for (const OptionalTensor& operand : {a, b, c, d, e, f}) {
    if (operand.has_value()) p.operands[count++] = operand_of(operand.value());
  }
  for (int axis = 0; axis + 1 < x.ndim(); ++axis) p.sizes[kChainAxes + 1 - x.ndim() + axis] = x.size(axis);
  launch_on_device_of(x, "chain", [&](cudaStream_t stream) { return chain(p, stream); });
}

}  // namespace
}  // namespace fastpatch::chain_binding

FASTPATCH_EXPORT(chain, fastpatch::chain_binding::forward);
