#include "kernels/linear/matmul.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::matmul_binding {
namespace {

// Each operand has dense rows or dense columns, and at least two of both.
MatmulShape shape_of(Tensor a, Tensor b, const OptionalTensor& bias, Tensor out) {
  const bool a_is_transposed = a.stride(1) != 1, b_is_transposed = b.stride(1) != 1;
  return {a.size(0),
          b.size(1),
          a.size(1),
          a.stride(a_is_transposed),
          b.stride(b_is_transposed),
          a_is_transposed,
          b_is_transposed,
          bias.has_value(),
          dtype_of(a),
          dtype_of(out)};
}

int64_t workspace(Tensor a, Tensor b, OptionalTensor bias, Tensor out) {
  const tvm::ffi::CUDADeviceGuard guard(a.device().device_id);
  return matmul_workspace(shape_of(a, b, bias, out));
}

void run(Tensor a, Tensor b, OptionalTensor bias, OptionalTensor addend, Tensor out, OptionalTensor workspace) {
  const MatmulOperands operands = {pointer<void>(a),      pointer<void>(b),   pointer<void>(bias),
                                   pointer<void>(addend), pointer<void>(out), pointer<void>(workspace)};
  launch_on_device_of(a, "cuBLASLt",
                      [&](cudaStream_t stream) { return matmul(shape_of(a, b, bias, out), operands, stream); });
}

}  // namespace
}  // namespace fastpatch::matmul_binding

FASTPATCH_EXPORT(has_cublas, fastpatch::has_cublas);
FASTPATCH_EXPORT(matmul_workspace, fastpatch::matmul_binding::workspace);
FASTPATCH_EXPORT(matmul, fastpatch::matmul_binding::run);
