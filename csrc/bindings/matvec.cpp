#include "kernels/matvec.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

MatvecLayer layer(const OptionalTensor& weight, const OptionalTensor& bias, const OptionalTensor& out) {
  const int outputs = weight.has_value() ? weight.value().size(0) : 0;
  return {pointer<void>(weight), pointer<void>(bias), pointer<void>(out), outputs};
}

void forward(Tensor x, OptionalTensor weight0, OptionalTensor bias0, OptionalTensor out0, OptionalTensor weight1,
             OptionalTensor bias1, OptionalTensor out1, OptionalTensor weight2, OptionalTensor bias2,
             OptionalTensor out2) {
  const int inputs = x.size(-1);
  const MatvecParams p{array(x),
                       int(x.numel() / inputs),
                       inputs,
                       {layer(weight0, bias0, out0), layer(weight1, bias1, out1), layer(weight2, bias2, out2)}};
  launch_beside(x, "matvec", [&](cudaStream_t stream) { return matvec(p, stream); });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(matvec, fastpatch::forward);
