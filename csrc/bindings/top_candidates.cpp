#include "kernels/sampling/top_candidates.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::top_candidates_binding {
namespace {

void forward(Tensor scores, Tensor beam_scores, Tensor shortlists, Tensor values, Tensor indices) {
  CandidateParams p;
  p.scores = pointer<float>(scores), p.beam_scores = pointer<float>(beam_scores);
  p.shortlists = pointer<uint64_t>(shortlists), p.values = pointer<float>(values),
  p.indices = pointer<int64_t>(indices);
  p.prompts = indices.size(0), p.beams = scores.size(0) / p.prompts, p.tokens = scores.size(1);
  p.slices = shortlists.size(1), p.count = shortlists.size(2);
  launch_on_device_of(scores, "top_candidates", [&](cudaStream_t stream) { return top_candidates(p, stream); });
}

}  // namespace
}  // namespace fastpatch::top_candidates_binding

FASTPATCH_EXPORT(top_candidates, fastpatch::top_candidates_binding::forward);
