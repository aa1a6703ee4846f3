#include "kernels/activation/gated_activation.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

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
              OptionalTensor out, int activation) {
  launch_on_device_of(gate, "gated_activation_backward", [&](cudaStream_t stream) {
    return gated_activation_backward(params(gate, up, activation), rows_of(grad_out), rows_of(grad_gate),
                                     rows_of(grad_up), rows_of(out), stream);
  });
}

}  // namespace
}  // namespace fastpatch::gated_activation_binding

FASTPATCH_EXPORT(gated_activation, fastpatch::gated_activation_binding::forward);
FASTPATCH_EXPORT(gated_activation_backward, fastpatch::gated_activation_binding::backward);
