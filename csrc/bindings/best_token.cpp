#include "kernels/sampling/best_token.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::best_token_binding {
namespace {

void forward(Tensor logits, OptionalTensor noise, Tensor winners, Tensor out, double temperature) {
  BestTokenParams p;
  p.logits = array(logits), p.stride = stride(logits, 0);
  p.noise = pointer<float>(noise), p.inverse_temperature = 1.f / float(temperature);
  p.winners = pointer<uint64_t>(winners), p.out = pointer<int64_t>(out);
  p.rows = logits.size(0), p.tokens = logits.size(1), p.slices = winners.size(1);
  launch_on_device_of(logits, "best_token", [&](cudaStream_t stream) { return best_token(p, stream); });
}

}  // namespace
}  // namespace fastpatch::best_token_binding

FASTPATCH_EXPORT(best_token, fastpatch::best_token_binding::forward);
