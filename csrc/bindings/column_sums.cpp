#include "kernels/axis/column_sums.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::column_sums_binding {
namespace {

int parts_of(Tensor x) {
  const tvm::ffi::CUDADeviceGuard guard(x.device().device_id);
  return column_sum_parts(x.numel() / x.size(-1), x.size(-1));
}

void run(Tensor x, OptionalTensor partials, Tensor out) {
  launch_on_device_of(x, "column_sums", [&](cudaStream_t stream) {
    return column_sums(array(x), x.numel() / x.size(-1), row_stride(x), pointer<float>(partials),
                       partials.has_value() ? partials.value().size(0) : 1, array(out), x.size(-1), stream);
  });
}

}  // namespace
}  // namespace fastpatch::column_sums_binding

FASTPATCH_EXPORT(column_sum_parts, fastpatch::column_sums_binding::parts_of);
FASTPATCH_EXPORT(column_sums, fastpatch::column_sums_binding::run);
