#include "kernels/linear/row_adapters.h"

#include "bindings/fields.h"

namespace fastpatch::row_adapters_binding {
namespace {

RowAdapter adapter_of(Fields f) {
  const Array down = f.next_array();
  RowAdapter adapter = {down.data, f.next_pointer(), down.dtype};
  adapter.dropout.seed = f.next_pointer<int64_t>(), adapter.dropout.dropped_levels = f.next<int>();
  if (!adapter.dropout.seed) adapter.dropout.dropped_levels = 0;
  adapter.number = adapter.dropout.site = f.next<int>();
  adapter.scale = f.next<float>(), adapter.rank = f.next<int>();
  return adapter;
}

// Each layer is its product, its result, its width and a list of its adapters. A negative `activation` is no gate.
void forward(Tensor x, List layers, OptionalTensor choices, Tensor hidden, OptionalTensor residual, int activation,
             bool is_input_ready) {
  RowAdapterParams p = {array(x), int(x.size(0)), int(x.size(1)), pointer<int64_t>(choices), pointer<float>(hidden)};
  p.residual = pointer<void>(residual), p.is_input_ready = is_input_ready;
  p.is_gated = activation >= 0, p.activation = Activation(activation);
  for (const tvm::ffi::Any& layer : layers) {
    Fields f(layer);
    TVM_FFI_ICHECK(p.layer_count < kMostAdaptedLayers);
    p.layers[p.layer_count] = {f.next_pointer(), f.next_pointer(), f.next<int>(), p.adapter_count};
    for (const tvm::ffi::Any& fields : f.next<List>()) {
      TVM_FFI_ICHECK(p.adapter_count < kMostRowAdapters);
      RowAdapter& adapter = p.adapters[p.adapter_count++] = adapter_of(Fields(fields));
      adapter.first_rank = p.ranks;
      p.ranks += (adapter.rank + kAdapterRanks - 1) / kAdapterRanks * kAdapterRanks;
    }
    p.layers[p.layer_count++].end_adapter = p.adapter_count;
  }
  TVM_FFI_ICHECK(hidden.size(0) * kAdapterSlice >= p.inputs && hidden.size(2) == p.ranks);
  launch_on_device_of(x, "row_adapters", [&](cudaStream_t stream) { return row_adapters(p, stream); });
}

}  // namespace
}  // namespace fastpatch::row_adapters_binding

FASTPATCH_EXPORT(row_adapters, fastpatch::row_adapters_binding::forward);
