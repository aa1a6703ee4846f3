#include "kernels/norm/group_norm.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::group_norm_binding {
namespace {

void forward(Tensor x, OptionalTensor addend, OptionalTensor weight, OptionalTensor bias, Tensor out, Tensor moments,
             int groups, double eps, bool applies_silu) {
  GroupNormParams p = {array(x), array(out), array(addend), array(weight), array(bias), pointer<float2>(moments)};
  p.batch = x.size(0);
  p.channels = x.size(1);
  p.groups = groups;
  p.positions = x.numel() / (p.batch * p.channels);
  p.eps = float(eps);
  p.applies_silu = applies_silu;
  launch_on_device_of(x, "group_norm", [&](cudaStream_t stream) { return group_norm(p, stream); });
}

}  // namespace
}  // namespace fastpatch::group_norm_binding

FASTPATCH_EXPORT(group_norm, fastpatch::group_norm_binding::forward);
