#include "kernels/attention/take_tokens.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::take_tokens_binding {
namespace {

void forward(Tensor source, Tensor index, Tensor out, double fill) {
  TakeTokensParams p{heads_of(source), pointer<int>(index), pointer<void>(out), dtype_of(out)};
  p.batch = out.size(0), p.heads = out.size(1), p.tokens = out.size(2), p.size = out.size(3);
  p.fill = float(fill);
  launch_on_device_of(out, "take_tokens", [&](cudaStream_t stream) { return take_tokens(p, stream); });
}

}  // namespace
}  // namespace fastpatch::take_tokens_binding

FASTPATCH_EXPORT(take_tokens, fastpatch::take_tokens_binding::forward);
