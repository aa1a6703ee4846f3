#include "kernels/linear/routing.h"

#include <tvm/ffi/string.h>

#include <cstring>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::routing_binding {
namespace {

// `code` holds the instructions as the kernel reads them, and `anchor` is any tensor on its GPU.
void run(Tensor anchor, int rows, tvm::ffi::Bytes code) {
  RoutingParams p = {};
  if (code.size() > sizeof(p.instructions)) TVM_FFI_THROW(ValueError) << "fastpatch was given too long a routing";
  memcpy(p.instructions, code.data(), code.size());
  p.count = code.size() / sizeof(RowInstruction), p.rows = rows;
  launch_on_device_of(anchor, "route", [&](cudaStream_t stream) { return route(p, stream); });
}

}  // namespace
}  // namespace fastpatch::routing_binding

FASTPATCH_EXPORT(route, fastpatch::routing_binding::run);
