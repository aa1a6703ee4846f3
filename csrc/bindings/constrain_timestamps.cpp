#include "kernels/sampling/constrain_timestamps.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::constrain_timestamps_binding {
namespace {

void forward(Tensor scores, Tensor text, Tensor out, int start, int first_timestamp, int end_token, int last_opening,
             bool weighs) {
  TimestampParams p;
  p.scores = array(scores), p.scores_stride = stride(scores, 0);
  p.text = pointer<int64_t>(text), p.text_stride = stride(text, 0), p.out = pointer<float>(out);
  p.rows = scores.size(0), p.tokens = scores.size(1), p.length = text.size(1);
  p.start = start, p.first_timestamp = first_timestamp, p.end_token = end_token, p.last_opening = last_opening;
  p.weighs = weighs;
  launch_on_device_of(scores, "constrain_timestamps",
                      [&](cudaStream_t stream) { return constrain_timestamps(p, stream); });
}

}  // namespace
}  // namespace fastpatch::constrain_timestamps_binding

FASTPATCH_EXPORT(constrain_timestamps, fastpatch::constrain_timestamps_binding::forward);
