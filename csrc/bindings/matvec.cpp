#include "kernels/matvec.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

void forward(Tensor x, Tensor weight, OptionalTensor bias, Tensor out) {
  const int inputs = weight.size(1);
  const MatvecParams p{array(x), array(weight),      array(bias), array(out), int(x.numel() / inputs),
                       inputs,   int(weight.size(0))};
  launch_beside(x, "matvec", [&](cudaStream_t stream) { return matvec(p, stream); });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(matvec, fastpatch::forward);
