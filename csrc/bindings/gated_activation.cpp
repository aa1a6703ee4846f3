#include "kernels/activation/gated_activation.h"

#include "bindings/export.h"
#include "bindings/tensors.h"
#include "kernels/activation/hidden_units.h"

namespace fastpatch::gated_activation_binding {
namespace {

RowArray rows_of(const OptionalTensor& x) {
  return x.has_value() ? RowArray{array(x), row_stride(x.value())} : RowArray{};
}

GatedParams params(Tensor gate, const OptionalTensor& up, int activation) {
  return {rows_of(gate), rows_of(up), gate.numel() / gate.size(-1), gate.size(-1), Activation(activation)};
}

void forward(Tensor gate, OptionalTensor up, Tensor out, int activation) {
  launch_on_device_of(gate, "gated_activation", [&](cudaStream_t stream) {
    return gated_activation(params(gate, up, activation), rows_of(out), stream);
  });
}

void backward(Tensor grad_out, Tensor gate, OptionalTensor up, Tensor grad_gate, OptionalTensor grad_up,
              int activation) {
  launch_on_device_of(gate, "gated_activation_backward", [&](cudaStream_t stream) {
    return gated_activation_backward(params(gate, up, activation), rows_of(grad_out), rows_of(grad_gate),
                                     rows_of(grad_up), stream);
  });
}

void hidden_forward(Tensor gate, OptionalTensor up, OptionalTensor bias, OptionalTensor seed, Tensor out,
                    int activation, int site, int dropped_levels) {
  const HiddenUnits units = {
      params(gate, up, activation), array(bias), {pointer<int64_t>(seed), site, dropped_levels}, pointer<void>(out)};
  launch_on_device_of(gate, "hidden_units", [&](cudaStream_t stream) { return hidden_units(units, stream); });
}

int hidden_parts(Tensor gate) {
  const tvm::ffi::CUDADeviceGuard guard(gate.device().device_id);
  return hidden_unit_parts(gate.numel() / gate.size(-1), gate.size(-1));
}

void hidden_backward(Tensor grad_out, Tensor gate, OptionalTensor up, OptionalTensor bias, OptionalTensor seed,
                     Tensor grad_gate, OptionalTensor grad_up, OptionalTensor grad_bias, OptionalTensor partials,
                     int activation, int site, int dropped_levels) {
  const HiddenUnits units = {params(gate, up, activation), array(bias), {pointer<int64_t>(seed), site, dropped_levels}};
  const HiddenGradients grads = {pointer<void>(grad_out), pointer<void>(grad_gate), pointer<void>(grad_up),
                                 array(grad_bias), pointer<float>(partials)};
  launch_on_device_of(gate, "hidden_units_backward",
                      [&](cudaStream_t stream) { return hidden_units_backward(units, grads, stream); });
}

}  // namespace
}  // namespace fastpatch::gated_activation_binding

FASTPATCH_EXPORT(gated_activation, fastpatch::gated_activation_binding::forward);
FASTPATCH_EXPORT(gated_activation_backward, fastpatch::gated_activation_binding::backward);
FASTPATCH_EXPORT(hidden_units, fastpatch::gated_activation_binding::hidden_forward);
FASTPATCH_EXPORT(hidden_unit_parts, fastpatch::gated_activation_binding::hidden_parts);
FASTPATCH_EXPORT(hidden_units_backward, fastpatch::gated_activation_binding::hidden_backward);
