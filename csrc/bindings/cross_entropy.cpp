#include "kernels/loss/cross_entropy.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::cross_entropy_binding {
namespace {

LogitRows rows_of(Tensor logits, Tensor target, Tensor summary) {
  LogitRows p = {array(logits), pointer<int64_t>(target), pointer<float>(summary)};
  p.rows = logits.size(0), p.stride = stride(logits, 0), p.columns = logits.size(1);
  return p;
}

void summarize(Tensor logits, Tensor target, Tensor summary, OptionalTensor copy) {
  LogitRows p = rows_of(logits, target, summary);
  if (copy.has_value()) p.out = pointer<void>(copy), p.out_stride = stride(copy.value(), 0);
  launch_on_device_of(logits, "summarize_logits", [&](cudaStream_t stream) { return summarize_logits(p, stream); });
}

void gradient(Tensor logits, Tensor target, Tensor summary, Tensor scales, Tensor grad) {
  LogitRows p = rows_of(logits, target, summary);
  p.out = pointer<void>(grad), p.out_stride = stride(grad, 0);
  launch_on_device_of(logits, "logit_gradient", [&](cudaStream_t stream) {
    return logit_gradient(p, pointer<float>(scales), stride(scales, 0), stream);
  });
}

void scale(Tensor x, Tensor factor) {
  launch_on_device_of(x, "scale_gradient", [&](cudaStream_t stream) {
    return scale_gradient(array(x), x.numel(), pointer<float>(factor), stream);
  });
}

}  // namespace
}  // namespace fastpatch::cross_entropy_binding

FASTPATCH_EXPORT(summarize_logits, fastpatch::cross_entropy_binding::summarize);
FASTPATCH_EXPORT(logit_gradient, fastpatch::cross_entropy_binding::gradient);
FASTPATCH_EXPORT(scale_gradient, fastpatch::cross_entropy_binding::scale);
