#include "kernels/linear/activated_linear.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::activated_linear_binding {
namespace {

void forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor out, int activation) {
  ActivatedLinearParams p = {pointer<void>(x), pointer<void>(weight), pointer<void>(bias), pointer<void>(out)};
  p.dtype = dtype_of(x), p.activation = Activation(activation);
  p.columns = weight.size(0), p.depth = weight.size(1), p.rows = x.numel() / p.depth;
  launch_on_device_of(x, "activated_linear", [&](cudaStream_t stream) { return activated_linear(p, stream); });
}

}  // namespace
}  // namespace fastpatch::activated_linear_binding

FASTPATCH_EXPORT(activated_linear, fastpatch::activated_linear_binding::forward);
