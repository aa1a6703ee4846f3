#include "kernels/pointwise/transpose.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::transpose_binding {
namespace {

void forward(Tensor x, OptionalTensor bias, OptionalTensor residual, Tensor out) {
  const TransposeParams p = {array(x),  array(out),     array(bias),   array(residual),
                             x.size(0), int(x.size(1)), int(x.size(2))};
  launch_on_device_of(x, "transpose", [&](cudaStream_t stream) { return transpose(p, stream); });
}

}  // namespace
}  // namespace fastpatch::transpose_binding

FASTPATCH_EXPORT(transpose, fastpatch::transpose_binding::forward);
