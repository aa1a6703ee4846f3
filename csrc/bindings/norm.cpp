#include "kernels/norm.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

NormInputs inputs(Tensor x, OptionalTensor other, OptionalTensor weight, OptionalTensor bias, double eps,
                  double weight_offset, bool center, bool clamp, int fusion, int gate) {
  NormInputs in;
  in.x = array(x);
  in.other = array(other);
  in.x_stride = row_stride(x);
  in.other_stride = other.has_value() ? row_stride(other.value()) : 0;
  in.weight = array(weight);
  in.bias = array(bias);
  in.width = x.size(-1);
  in.rows = x.numel() / in.width;
  in.eps = float(eps);
  in.weight_offset = weight.has_value() ? float(weight_offset) : 1.f;
  in.center = center;
  in.clamp = clamp;
  in.fusion = NormFusion(fusion);
  in.gate = Activation(gate);
  return in;
}

enum Rounding { kToInput, kToWeight, kUnrounded };

void forward(Tensor x, OptionalTensor other, OptionalTensor weight, OptionalTensor bias, Tensor out, OptionalTensor sum,
             double eps, double weight_offset, int rounding, bool center, bool clamp, int fusion, int gate) {
  const NormInputs in = inputs(x, other, weight, bias, eps, weight_offset, center, clamp, fusion, gate);
  const DType rounded = rounding == kToInput ? in.x.dtype : rounding == kToWeight ? in.weight.dtype : DType::kFloat32;
  launch_beside(x, "norm", [&](cudaStream_t stream) { return norm(in, rounded, array(out), array(sum), stream); });
}

int64_t partial_rows(Tensor x) {
  const tvm::ffi::CUDADeviceGuard guard(x.device().device_id);
  return norm_partial_rows(x.numel() / x.size(-1), x.size(-1), dtype_of(x));
}

void backward(Tensor grad_out, Tensor x, OptionalTensor other, OptionalTensor weight, Tensor grad_x,
              OptionalTensor grad_other, OptionalTensor weight_partials, OptionalTensor bias_partials, double eps,
              double weight_offset, bool center, int fusion, int gate) {
  const NormInputs in = inputs(x, other, weight, {}, eps, weight_offset, center, false, fusion, gate);
  const NormGradients grads{
      array(grad_out), array(grad_x), array(grad_other), pointer<float>(weight_partials), pointer<float>(bias_partials),
      partial_rows(x)};
  launch_beside(x, "norm_backward", [&](cudaStream_t stream) { return norm_backward(in, grads, stream); });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(norm, fastpatch::forward);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(norm_partial_rows, fastpatch::partial_rows);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(norm_backward, fastpatch::backward);
