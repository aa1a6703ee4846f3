#include "kernels/linear/experts.h"

#include "bindings/stored_experts.h"

namespace fastpatch::experts_binding {
namespace {

void products(Fields f) {
  const Tensor x = f.next<Tensor>(), index = f.next<Tensor>();
  ExpertParams p = {array(x), int(index.numel()), int(index.size(1)), int(index.numel() / x.size(0))};
  p.index = pointer<int64_t>(index), p.experts = next_experts(f), p.index_is_old = f.next<bool>();
  p.bias = f.next_array(), p.out = f.next_pointer();
  if (const auto upcoming = f.next<OptionalTensor>(); upcoming.has_value()) {
    const Tensor data = upcoming.value();
    p.upcoming = pointer<char>(data), p.upcoming_pitch = data.numel() / p.experts.count * (data.dtype().bits / 8);
  }
  p.sum = {f.next_array(), f.next_pointer(), f.next_pointer()};
  p.gated = f.next_pointer(), p.gate = next_gate(f);
  launch_on_device_of(x, "expert_products", [&](cudaStream_t stream) { return expert_products(p, stream); });
}

}  // namespace
}  // namespace fastpatch::experts_binding

FASTPATCH_EXPORT_FIELDS(expert_products, fastpatch::experts_binding::products);
