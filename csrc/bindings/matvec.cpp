#include "kernels/linear/matvec.h"

#include <tvm/ffi/container/array.h>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::matvec_binding {
namespace {

// weight, bias, out, result, cache
using LayerTensors = tvm::ffi::Array<tvm::ffi::Optional<tvm::ffi::Tensor>>;

MatvecLayer layer_of(const LayerTensors& tensors) {
  const auto data = [&](int index) -> void* {
    if (!tensors[index].has_value()) return nullptr;
    const tvm::ffi::Tensor tensor = tensors[index].value();
    return pointer<void>(Tensor(tensor));
  };
  const tvm::ffi::Tensor out = tensors[2].value(), stored = tensors[4].value_or(out);
  const HeadArray cache = data(4) ? heads_of(stored) : HeadArray{};
  return {data(0), data(1), data(2), stride(out, 0), data(3), cache, int(out.size(1))};
}

// `operand` is the residual or the cosines.
void forward(Tensor x, OptionalTensor norm_weight, OptionalTensor normed, double eps, double weight_offset,
             bool rounds_before_weight, tvm::ffi::Array<LayerTensors> layers, int epilogue, OptionalTensor operand,
             OptionalTensor sin, int activation, bool interleaved, int head_size, OptionalTensor position) {
  MatvecParams p = {array(x), int(x.size(0)), int(x.size(1))};
  p.norm = {pointer<void>(norm_weight), pointer<void>(normed), float(eps), float(weight_offset), rounds_before_weight};
  for (size_t i = 0; i < layers.size(); ++i) p.layers[i] = layer_of(layers[i]);
  p.epilogue = Epilogue(epilogue), p.activation = Activation(activation);
  p.residual = p.cos = pointer<void>(operand), p.sin = pointer<void>(sin);
  if (sin.has_value()) p.table_stride = stride(sin.value(), 0), p.rotated = sin.value().size(-1);
  p.interleaved = interleaved, p.head_size = head_size, p.position = pointer<int64_t>(position);
  launch_on_device_of(x, "matvec", [&](cudaStream_t stream) { return matvec(p, stream); });
}

}  // namespace
}  // namespace fastpatch::matvec_binding

FASTPATCH_EXPORT(matvec, fastpatch::matvec_binding::forward);
FASTPATCH_EXPORT(matvec_takes_norm, fastpatch::matvec_takes_norm);
