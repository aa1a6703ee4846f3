#include "kernels/attention/pages.h"

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::pages_binding {
namespace {

void copy(Tensor table, Tensor keys, Tensor values, int64_t key_start, int64_t value_start, bool is_to_pages) {
  CopyPagesParams p;
  p.table = {pointer<int64_t>(table), stride(table, 0)};
  p.keys = heads_of(keys), p.values = heads_of(values), p.key_start = key_start, p.value_start = value_start;
  p.batch = keys.size(0), p.heads = keys.size(1), p.tokens = keys.size(2), p.head_size = keys.size(3);
  p.element_bytes = size_of(dtype_of(keys)), p.is_to_pages = is_to_pages;
  launch_on_device_of(keys, "copy_pages", [&](cudaStream_t stream) { return copy_pages(p, stream); });
}

}  // namespace
}  // namespace fastpatch::pages_binding

FASTPATCH_EXPORT(copy_pages, fastpatch::pages_binding::copy);
