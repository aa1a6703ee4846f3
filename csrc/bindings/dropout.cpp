#include "kernels/dropout/dropout.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::dropout_binding {
namespace {

void run(Tensor x, Tensor seed, Tensor out, int site, int dropped_levels) {
  launch_on_device_of(x, "dropout", [&](cudaStream_t stream) {
    return dropout(array(x), array(out), x.numel(), {pointer<int64_t>(seed), site, dropped_levels}, stream);
  });
}

}  // namespace
}  // namespace fastpatch::dropout_binding

FASTPATCH_EXPORT(dropout, fastpatch::dropout_binding::run);
