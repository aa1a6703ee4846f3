#include "kernels/sampling/sample.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::sample_binding {
namespace {

void forward(Tensor logits, Tensor noise, Tensor counts, Tensor out, double temperature, int top_k, double top_p,
             double min_p) {
  SampleParams p;
  p.logits = array(logits), p.stride = stride(logits, 0);
  p.noise = pointer<float>(noise), p.counts = pointer<int>(counts), p.out = pointer<int64_t>(out);
  p.rows = logits.size(0), p.tokens = logits.size(1);
  p.inverse_temperature = 1.f / float(temperature), p.top_k = top_k;
  p.dropped_mass = float(1 - top_p), p.min_p = float(min_p);
  launch_on_device_of(logits, "sample", [&](cudaStream_t stream) { return sample(p, stream); });
}

}  // namespace
}  // namespace fastpatch::sample_binding

FASTPATCH_EXPORT(sample, fastpatch::sample_binding::forward);
