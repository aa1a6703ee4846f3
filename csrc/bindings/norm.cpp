#include "kernels/norm/norm.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::norm_binding {
namespace {

NormInputs inputs(Tensor x, const OptionalTensor& other, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, double weight_offset, bool center, bool clamp, int fusion, int gate) {
  NormInputs in;
  in.x = array(x);
  in.other = array(other);
  in.x_stride = row_stride(x);
  in.other_stride = other.has_value() ? row_stride(other.value()) : 0;
  in.weight = array(weight);
  in.bias = array(bias);
  in.width = x.size(-1);
  in.rows = x.numel() / in.width;
  in.per_column = 1.f / in.width;
  in.eps = float(eps);
  in.weight_offset = weight.has_value() ? float(weight_offset) : 1.f;
  in.center = center;
  in.clamp = clamp;
  in.fusion = NormFusion(fusion);
  in.gate = Activation(gate);
  return in;
}

void run(Tensor x, const NormInputs& in, int rounding, Array out, Array sum) {
  const DType rounded = rounding_dtype(rounding, in.x.dtype, in.weight.dtype);
  launch_on_device_of(x, "norm", [&](cudaStream_t stream) { return norm(in, rounded, out, sum, stream); });
}

void forward(Tensor x, OptionalTensor other, OptionalTensor weight, OptionalTensor bias, Tensor out, OptionalTensor sum,
             double eps, double weight_offset, int rounding, bool center, bool clamp, int fusion, int gate) {
  const NormInputs in = inputs(x, other, weight, bias, eps, weight_offset, center, clamp, fusion, gate);
  run(x, in, rounding, array(out), array(sum));
}

// The usual call, checked here because Python would take longer than the launch. Returns false for any other.
bool try_forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor out, double eps, double weight_offset,
                 int rounding, bool center) {
  const auto fits = [&](Tensor vector) {
    return vector.ndim() == 1 && vector.size(0) == x.size(-1) && vector.stride(0) == 1 && vector.dtype() == x.dtype() &&
           vector.device().device_type == kDLCUDA && vector.device().device_id == x.device().device_id;
  };
  if (x.ndim() == 0 || x.numel() == 0 || !fits(weight) || (bias.has_value() && !fits(bias.value()))) return false;
  const NormInputs in = inputs(x, {}, weight, bias, eps, weight_offset, center, false, 0, 0);
  run(x, in, rounding, array(out), {});
  return true;
}

int64_t partial_rows(Tensor grad_out, Tensor x, OptionalTensor weight, int fusion) {
  const tvm::ffi::CUDADeviceGuard guard(x.device().device_id);
  return norm_partial_rows(inputs(x, {}, weight, {}, 0, 0, false, false, fusion, 0), array(grad_out));
}

void backward(Tensor grad_out, Tensor x, OptionalTensor other, OptionalTensor weight, Tensor grad_x,
              OptionalTensor grad_other, OptionalTensor weight_partials, OptionalTensor bias_partials, double eps,
              double weight_offset, bool center, int fusion, int gate) {
  const NormInputs in = inputs(x, other, weight, {}, eps, weight_offset, center, false, fusion, gate);
  const NormGradients grads{array(grad_out),
                            array(grad_x),
                            array(grad_other),
                            pointer<float>(weight_partials),
                            pointer<float>(bias_partials),
                            partial_rows(grad_out, x, weight, fusion)};
  launch_on_device_of(x, "norm_backward", [&](cudaStream_t stream) { return norm_backward(in, grads, stream); });
}

}  // namespace
}  // namespace fastpatch::norm_binding

FASTPATCH_EXPORT(norm, fastpatch::norm_binding::forward);
FASTPATCH_EXPORT(try_norm, fastpatch::norm_binding::try_forward);
FASTPATCH_EXPORT(norm_partial_rows, fastpatch::norm_binding::partial_rows);
FASTPATCH_EXPORT(norm_backward, fastpatch::norm_binding::backward);
