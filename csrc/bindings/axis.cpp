#include "kernels/axis/axis.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::axis_binding {
namespace {

void reduce(Tensor x, Tensor out, int op) {
  const Axis axis{x.size(0), x.size(1), x.size(2), out.size(1)};
  launch_on_device_of(
      x, "reduce", [&](cudaStream_t stream) { return reduce_axis(array(x), array(out), axis, ReduceOp(op), stream); });
}

void cumsum(Tensor x, OptionalTensor chunk_sums, Tensor out, bool reverse) {
  const Axis axis{x.size(0), x.size(1), x.size(2), chunk_sums.has_value() ? chunk_sums.value().size(1) : 1};
  launch_on_device_of(x, "cumsum", [&](cudaStream_t stream) {
    return cumsum_axis(array(x), array(chunk_sums), array(out), axis, reverse, stream);
  });
}

}  // namespace
}  // namespace fastpatch::axis_binding

FASTPATCH_EXPORT(reduce, fastpatch::axis_binding::reduce);
FASTPATCH_EXPORT(cumsum, fastpatch::axis_binding::cumsum);
