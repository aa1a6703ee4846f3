#include "kernels/sampling/sample_fp32.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::sample_fp32_binding {
namespace {

void forward(Tensor logits, Tensor noise, Tensor maxima, Tensor out, double temperature, int top_k, double top_p,
             double min_p) {
  SampleFp32Params p;
  p.logits = pointer<float>(logits), p.stride = stride(logits, 0);
  p.noise = pointer<float>(noise), p.maxima = pointer<uint32_t>(maxima), p.out = pointer<int64_t>(out);
  p.rows = logits.size(0), p.tokens = logits.size(1);
  p.inverse_temperature = float(1 / temperature), p.top_k = top_k;
  p.dropped_mass = float(1 - top_p), p.min_p = float(min_p);
  launch_on_device_of(logits, "sample_fp32", [&](cudaStream_t stream) { return sample_fp32(p, stream); });
}

}  // namespace
}  // namespace fastpatch::sample_fp32_binding

FASTPATCH_EXPORT(sample_fp32, fastpatch::sample_fp32_binding::forward);
