#include "kernels/loss/cross_entropy.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::cross_entropy_binding {
namespace {

LogitColumns columns_of(Tensor logits, Tensor target, int64_t first_column) {
  return {array(logits), pointer<int64_t>(target), logits.size(0), first_column, int(logits.size(1))};
}

void summarize(Tensor logits, Tensor target, Tensor summary, int64_t first_column) {
  launch_on_device_of(logits, "summarize_logits", [&](cudaStream_t stream) {
    return summarize_logits(columns_of(logits, target, first_column), pointer<float>(summary), stream);
  });
}

void gradient(Tensor logits, Tensor target, Tensor whole, Tensor scale, Tensor grad, int64_t first_column) {
  launch_on_device_of(logits, "logit_gradient", [&](cudaStream_t stream) {
    return logit_gradient(columns_of(logits, target, first_column), pointer<float>(whole), pointer<float>(scale),
                          pointer<void>(grad), stream);
  });
}

}  // namespace
}  // namespace fastpatch::cross_entropy_binding

FASTPATCH_EXPORT(summarize_logits, fastpatch::cross_entropy_binding::summarize);
FASTPATCH_EXPORT(logit_gradient, fastpatch::cross_entropy_binding::gradient);
