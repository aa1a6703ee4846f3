#include "kernels/cross_entropy.h"

#include "bindings/tensors.h"

namespace fastpatch {
namespace {

LogitColumns columns_of(Tensor logits, Tensor target, int64_t first_column) {
  return {array(logits), pointer<int64_t>(target), logits.size(0), first_column, int(logits.size(1))};
}

void summarize(Tensor logits, Tensor target, Tensor summary, int64_t first_column) {
  launch_beside(logits, "summarize_logits", [&](cudaStream_t stream) {
    return summarize_logits(columns_of(logits, target, first_column), pointer<float>(summary), stream);
  });
}

void gradient(Tensor logits, Tensor target, Tensor whole, Tensor scale, Tensor grad, int64_t first_column) {
  launch_beside(logits, "logit_gradient", [&](cudaStream_t stream) {
    return logit_gradient(columns_of(logits, target, first_column), pointer<float>(whole), pointer<float>(scale),
                          pointer<void>(grad), stream);
  });
}

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(summarize_logits, fastpatch::summarize);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(logit_gradient, fastpatch::gradient);
