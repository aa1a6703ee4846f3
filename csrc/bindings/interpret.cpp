#include "kernels/pointwise/interpret.h"

#include <tvm/ffi/string.h>

#include <cstring>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::interpret_binding {
namespace {

// Both are arrays of the kernel's structs. `out` is any of the outputs, and names the GPU.
void forward(Tensor out, tvm::ffi::Bytes instructions, tvm::ffi::Bytes programs) {
  InterpretParams p = {};
  if (instructions.size() > sizeof p.instructions || programs.size() > sizeof p.programs) {
    TVM_FFI_THROW(ValueError) << "too much code for one launch of interpret";
  }
  std::memcpy(p.instructions, instructions.data(), instructions.size());
  std::memcpy(p.programs, programs.data(), programs.size());
  p.count = programs.size() / sizeof(ProgramSpan);
  launch_on_device_of(out, "interpret", [&](cudaStream_t stream) { return interpret(p, stream); });
}

}  // namespace
}  // namespace fastpatch::interpret_binding

FASTPATCH_EXPORT(interpret, fastpatch::interpret_binding::forward);
