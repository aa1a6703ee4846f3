#include "kernels/sampling/advance_beams.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::advance_beams_binding {
namespace {

void forward(Tensor scores, Tensor indices, Tensor text, OptionalTensor ends, OptionalTensor stops, Tensor next_text,
             Tensor beam_scores, Tensor parents, Tensor summary, int tokens) {
  BeamParams p;
  p.scores = pointer<float>(scores), p.indices = pointer<int64_t>(indices);
  p.text = pointer<int64_t>(text), p.text_stride = stride(text, 0);
  p.ends = pointer<int64_t>(ends), p.stops = pointer<int64_t>(stops);
  p.next_text = pointer<int64_t>(next_text), p.beam_scores = pointer<float>(beam_scores);
  p.parents = pointer<int64_t>(parents), p.summary = pointer<float>(summary);
  p.prompts = scores.size(0), p.beams = beam_scores.size(1), p.count = scores.size(1), p.length = text.size(1);
  p.end_count = ends.has_value() ? ends.value().size(0) : 0, p.tokens = tokens;
  launch_on_device_of(scores, "advance_beams", [&](cudaStream_t stream) { return advance_beams(p, stream); });
}

}  // namespace
}  // namespace fastpatch::advance_beams_binding

FASTPATCH_EXPORT(advance_beams, fastpatch::advance_beams_binding::forward);
