#include "kernels/experts/grouped.h"

#include "bindings/stored_experts.h"

namespace fastpatch::grouped_binding {
namespace {

// `order` is [tokens, slots of a token].
SlotGroups groups_of(Tensor order, Tensor starts) {
  return {pointer<int>(order), pointer<int>(starts), int(order.numel()), int(order.size(1)), int(starts.size(0) - 2)};
}

void sort(Tensor index, Tensor order, Tensor starts) {
  launch_on_device_of(index, "sort_slots", [&](cudaStream_t stream) {
    return sort_slots(pointer<int64_t>(index), groups_of(order, starts), stream);
  });
}

void add(Tensor rows, Tensor out) {
  launch_on_device_of(rows, "add_slots", [&](cudaStream_t stream) {
    return add_slots(array(rows), pointer<void>(out), out.size(0), rows.size(0) / out.size(0), out.size(1), stream);
  });
}

void gate(Tensor product, Tensor order, Tensor weights, OptionalTensor grad, Tensor out, OptionalTensor grad_weights,
          int activation) {
  GateParams p = {array(product), pointer<int>(order), int(order.numel()), int(product.size(1) / 2)};
  p.gate = {array(weights), Activation(activation)};
  p.grad = pointer<void>(grad), p.out = pointer<void>(out), p.grad_weights = pointer<void>(grad_weights);
  launch_on_device_of(product, "weighted_gate", [&](cudaStream_t stream) { return weighted_gate(p, stream); });
}

// `other` is the weight, or a matrix of the other kind than `x` for outer products.
void products(Tensor x, bool of_tokens, Tensor other, bool transposed, Tensor order, Tensor starts, OptionalTensor bias,
              OptionalTensor weights, int activation, Tensor out, Tensor tickets) {
  GroupedParams p = {groups_of(order, starts), dtype_of(x), {pointer<void>(x), int(x.size(1)), of_tokens}};
  if (other.ndim() == 2) {
    p.y = {pointer<void>(other), int(other.size(1)), !of_tokens};
  } else {
    p.weight = pointer<void>(other), p.transposed = transposed, p.bias = pointer<void>(bias);
  }
  p.gate = {array(weights), Activation(activation)};
  p.out = pointer<void>(out), p.columns = out.size(-1), p.tickets = pointer<unsigned>(tickets);
  launch_on_device_of(x, "grouped_products", [&](cudaStream_t stream) { return grouped_products(p, stream); });
}

void tiled(Fields f) {
  const Tensor x = f.next<Tensor>(), order = f.next<Tensor>(), starts = f.next<Tensor>();
  const TiledParams p = {groups_of(order, starts), array(x),       f.next<bool>(), next_experts(f), f.next_array(),
                         f.next_array(),           f.next<bool>(), next_gate(f),   f.next_pointer()};
  const bool is_for_hopper = f.next<bool>();
  launch_on_device_of(x, "tiled_products",
                      [&](cudaStream_t stream) { return tiled_products(p, is_for_hopper, stream); });
}

}  // namespace
}  // namespace fastpatch::grouped_binding

FASTPATCH_EXPORT(sort_slots, fastpatch::grouped_binding::sort);
FASTPATCH_EXPORT(add_slots, fastpatch::grouped_binding::add);
FASTPATCH_EXPORT(weighted_gate, fastpatch::grouped_binding::gate);
FASTPATCH_EXPORT(grouped_products, fastpatch::grouped_binding::products);
FASTPATCH_EXPORT_FIELDS(tiled_products, fastpatch::grouped_binding::tiled);
