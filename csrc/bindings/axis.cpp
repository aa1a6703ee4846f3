#include "kernels/axis.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

void reduce(Tensor x, Tensor out, int op) {
  const Axis axis{x.size(0), x.size(1), x.size(2), out.size(1)};
  launch_beside(x, "reduce",
                [&](cudaStream_t stream) { return reduce_axis(array(x), array(out), axis, ReduceOp(op), stream); });
}

void cumsum(Tensor x, OptionalTensor chunk_sums, Tensor out, bool reverse) {
  const Axis axis{x.size(0), x.size(1), x.size(2), chunk_sums.has_value() ? chunk_sums.value().size(1) : 1};
  launch_beside(x, "cumsum", [&](cudaStream_t stream) {
    return cumsum_axis(array(x), array(chunk_sums), array(out), axis, reverse, stream);
  });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(reduce, fastpatch::reduce);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cumsum, fastpatch::cumsum);
