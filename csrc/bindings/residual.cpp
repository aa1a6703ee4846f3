#include "kernels/norm/residual.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::residual_binding {
namespace {

ResidualSettings settings(Tensor x, const OptionalTensor& weight, const OptionalTensor& seed, int site,
                          int dropped_levels, double eps, double weight_offset, bool center) {
  const int width = x.size(-1);
  const DropoutParams dropout = {pointer<int64_t>(seed), site, dropped_levels};
  const float offset = weight.has_value() ? float(weight_offset) : 1.f;
  return {x.numel() / width, width, dropout, array(weight), float(eps), offset, center};
}

void forward(Tensor residual, OptionalTensor update, OptionalTensor update_bias, OptionalTensor seed,
             OptionalTensor weight, OptionalTensor bias, OptionalTensor normed, Tensor sum, OptionalTensor rounded,
             int site, int dropped_levels, double eps, double weight_offset, bool center, int rounding) {
  const ResidualSettings p = settings(residual, weight, seed, site, dropped_levels, eps, weight_offset, center);
  const DType dtype = rounding_dtype(rounding, dtype_of(sum), p.weight.dtype);
  const ResidualForward arrays = {array(residual), array(update), array(update_bias), array(bias),
                                  dtype,           array(sum),    array(normed),      array(rounded)};
  launch_on_device_of(residual, "residual", [&](cudaStream_t stream) { return residual_forward(p, arrays, stream); });
}

int parts_of(Tensor x) {
  const tvm::ffi::CUDADeviceGuard guard(x.device().device_id);
  return residual_parts(x.numel() / x.size(-1), x.size(-1));
}

void backward(OptionalTensor of_normed, OptionalTensor of_sum, OptionalTensor of_rounded, OptionalTensor sum,
              OptionalTensor seed, OptionalTensor weight, OptionalTensor of_residual, OptionalTensor of_update,
              OptionalTensor of_update_bias, OptionalTensor of_weight, OptionalTensor of_bias, OptionalTensor partials,
              int site, int dropped_levels, double eps, double weight_offset, bool center) {
  const Tensor x = sum.has_value() ? sum.value() : of_sum.value();
  const ResidualSettings p = settings(x, weight, seed, site, dropped_levels, eps, weight_offset, center);
  const ColumnTotals vectors = {{array(of_update_bias), array(of_weight), array(of_bias)}, p.width};
  const ResidualBackward grads = {array(sum),         array(of_sum),    array(of_normed), array(of_rounded),
                                  array(of_residual), array(of_update), vectors,          pointer<float>(partials)};
  launch_on_device_of(x, "residual_backward", [&](cudaStream_t stream) { return residual_backward(p, grads, stream); });
}

}  // namespace
}  // namespace fastpatch::residual_binding

FASTPATCH_EXPORT(residual, fastpatch::residual_binding::forward);
FASTPATCH_EXPORT(residual_parts, fastpatch::residual_binding::parts_of);
FASTPATCH_EXPORT(residual_backward, fastpatch::residual_binding::backward);
