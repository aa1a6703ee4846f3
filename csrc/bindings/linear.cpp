#include "kernels/linear/linear.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::linear_binding {
namespace {

Projection projection_of(OptionalTensor weight, OptionalTensor bias, OptionalTensor out) {
  return {pointer<void>(weight), pointer<void>(bias), pointer<void>(out),
          weight.has_value() ? int(weight.value().size(0)) : 0};
}

// A negative `activation` is none. With one, a second weight has no `out`, as the first is its gate.
// Without `splits`, the persistent kernel runs.
void forward(Tensor x, Tensor weight0, OptionalTensor weight1, OptionalTensor weight2, OptionalTensor bias0,
             OptionalTensor bias1, OptionalTensor bias2, OptionalTensor residual, Tensor out0, OptionalTensor out1,
             OptionalTensor out2, int activation, int tile_rows, int tile_columns, int stages, int splits,
             bool is_streamed, bool is_alone) {
  LinearParams p = {
      pointer<void>(x),
      pointer<void>(residual),
      {projection_of(weight0, bias0, out0), projection_of(weight1, bias1, out1), projection_of(weight2, bias2, out2)}};
  p.outputs = 1 + out1.has_value() + out2.has_value();
  p.dtype = dtype_of(x), p.depth = weight0.size(1), p.rows = x.numel() / p.depth;
  p.epilogue = activation < 0        ? LinearEpilogue::kPlain
               : weight1.has_value() ? LinearEpilogue::kGated
                                     : LinearEpilogue::kActivated;
  p.activation = Activation(activation);
  launch_on_device_of(x, "linear", [&](cudaStream_t stream) {
    return splits ? linear_split(p, {tile_rows, tile_columns, stages, is_streamed, is_alone}, splits, stream)
                  : linear_persistent(p, stream);
  });
}

}  // namespace
}  // namespace fastpatch::linear_binding

FASTPATCH_EXPORT(linear, fastpatch::linear_binding::forward);
