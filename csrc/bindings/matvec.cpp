#include "kernels/linear/matvec.h"

#include "bindings/weights.h"

namespace fastpatch::matvec_binding {
namespace {

MatvecOutput next_output(Fields& f) {
  return f.next_tensor([](Tensor x) { return MatvecOutput{pointer<void>(x), stride(x, 0)}; });
}

MatvecNorm next_norm(Fields& f) {
  return {f.next_pointer(), f.next_pointer(), f.next_pointer(), f.next<float>(),
          f.next<float>(),  f.next<bool>(),   f.next<bool>()};
}

MatvecLayer layer_of(Fields f) {
  MatvecLayer layer = {};
  layer.weight = next_weight(f);
  layer.outputs = f.next<int>(), layer.bias = f.next_pointer(), layer.out = next_output(f);
  layer.adapter = {f.next_array(),  f.next_array(),          f.next<int>(),
                   f.next<float>(), f.next_pointer<float>(), next_output(f)};
  layer.factor = f.next<float>(), layer.scaled = next_output(f);
  layer.result = next_output(f), layer.cache = f.next_tensor(heads_of);
  return layer;
}

MatvecTiling next_tiling(Fields& f) {
  MatvecTiling tiling = {f.next<int>(), f.next<int>(), f.next<bool>(), f.next<int>()};
  const OptionalTensor slots = f.next<OptionalTensor>();
  if (slots.has_value()) tiling.slots = pointer<float>(slots), tiling.slots_size = slots.value().numel();
  return tiling;
}

// Lists follow the fields of the structs. `operand` is the residual or the cosines.
void forward(Tensor x, List prologue, List layers, int format, List code, List tiles, int epilogue,
             OptionalTensor operand, OptionalTensor sin, int activation, bool interleaved, int head_size,
             OptionalTensor position, List upcoming) {
  MatvecParams p = {array(x), int(x.size(0)), int(x.size(1))};
  TVM_FFI_ICHECK(layers.size() <= kMostMatvecLayers && upcoming.size() <= kMostUpcoming);
  if (Fields f(prologue); !prologue.empty()) {
    p.sandwich = {next_norm(f), f.next_pointer(), f.next_pointer()}, p.norm = next_norm(f);
  }
  for (size_t i = 0; i < layers.size(); ++i) p.layers[i] = layer_of(Fields(layers[i]));
  for (size_t i = 0; i < upcoming.size(); ++i) {
    Fields range(upcoming[i]);
    const char* data = range.next_pointer<char>();
    p.upcoming[i] = {data + range.next<int64_t>() / 128 * 128, range.next<int64_t>()};
  }
  p.element = element_of(format, code);
  Fields tile_fields(tiles);
  const MatvecTiling tiling = tiles.empty() ? MatvecTiling{} : next_tiling(tile_fields);
  p.epilogue = Epilogue(epilogue), p.activation = Activation(activation);
  p.residual = p.cos = pointer<void>(operand), p.sin = pointer<void>(sin);
  if (sin.has_value()) p.table_stride = stride(sin.value(), 0), p.rotated = sin.value().size(-1);
  p.interleaved = interleaved, p.head_size = head_size, p.position = pointer<int64_t>(position);
  launch_on_device_of(x, "matvec", [&](cudaStream_t stream) { return matvec(p, tiling, stream); });
}

// One layer with no other step, on contiguous tensors.
void packed_linear(Fields f) {
  const Tensor x = f.next<Tensor>(), out = f.next<Tensor>();
  const int inputs = x.size(-1), outputs = out.size(-1);
  MatvecParams p = {array(x), int(x.numel() / inputs), inputs};
  MatvecLayer& layer = p.layers[0];
  layer.outputs = outputs, layer.out = {pointer<void>(out), outputs}, layer.bias = f.next_pointer();
  p.element = next_element(f), layer.weight = next_weight(f);
  const MatvecTiling tiling = next_tiling(f);
  launch_on_device_of(x, "packed_linear", [&](cudaStream_t stream) { return matvec(p, tiling, stream); });
}

}  // namespace
}  // namespace fastpatch::matvec_binding

FASTPATCH_EXPORT(matvec, fastpatch::matvec_binding::forward);
FASTPATCH_EXPORT_FIELDS(packed_linear, fastpatch::matvec_binding::packed_linear);
FASTPATCH_EXPORT(matvec_can_stage, fastpatch::matvec_can_stage);
