#include "kernels/sampling/penalize_repeats.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::penalize_repeats_binding {
namespace {

void forward(Tensor scores, Tensor text, Tensor ngrams, OptionalTensor starts, Tensor out, bool bans, double penalty) {
  RepeatParams p;
  p.scores = array(scores), p.scores_stride = stride(scores, 0);
  p.text = pointer<int64_t>(text), p.text_stride = stride(text, 0);
  p.ngrams = pointer<int64_t>(ngrams);
  p.group_stride = stride(ngrams, 0), p.ngram_stride = stride(ngrams, 1), p.token_stride = stride(ngrams, 2);
  p.starts = pointer<int64_t>(starts), p.out = pointer<float>(out);
  p.rows = scores.size(0), p.tokens = scores.size(1), p.length = text.size(1);
  p.rows_per_group = p.rows / ngrams.size(0), p.count = ngrams.size(1), p.size = ngrams.size(2);
  p.bans = bans, p.penalty = float(penalty), p.inverse_penalty = float(1 / penalty);
  launch_on_device_of(scores, "penalize_repeats", [&](cudaStream_t stream) { return penalize_repeats(p, stream); });
}

}  // namespace
}  // namespace fastpatch::penalize_repeats_binding

FASTPATCH_EXPORT(penalize_repeats, fastpatch::penalize_repeats_binding::forward);
