#include "kernels/device.h"

#include <tvm/ffi/string.h>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::device_binding {
namespace {

// The name of the CUDA error that keeps kernels from running on a GPU; empty if there is none.
tvm::ffi::String device_error(int index) {
  int previous = 0;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) status = cudaSetDevice(index);
  if (status == cudaSuccess) {
    status = check_device();
    if (previous != index) cudaSetDevice(previous);
  }
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorName(status);
}

tvm::ffi::String architectures() { return built_architectures(); }

int code_version_on(int index) {
  const tvm::ffi::CUDADeviceGuard guard(index);
  return code_version();
}

int cuda_version() { return CUDART_VERSION; }

}  // namespace
}  // namespace fastpatch::device_binding

FASTPATCH_EXPORT(device_error, fastpatch::device_binding::device_error);
FASTPATCH_EXPORT(architectures, fastpatch::device_binding::architectures);
FASTPATCH_EXPORT(code_version, fastpatch::device_binding::code_version_on);
FASTPATCH_EXPORT(cuda_version, fastpatch::device_binding::cuda_version);
