#include "kernels/device.h"

#include <tvm/ffi/string.h>

#include "bindings/tensors.h"

namespace fastpatch {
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

tvm::ffi::String architectures() { return FASTPATCH_ARCHITECTURES; }

int code_version_on(int index) {
  const tvm::ffi::CUDADeviceGuard guard(index);
  return code_version();
}

int cuda_version() { return CUDART_VERSION; }

}  // namespace
}  // namespace fastpatch

TVM_FFI_DLL_EXPORT_TYPED_FUNC(device_error, fastpatch::device_error);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(architectures, fastpatch::architectures);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(code_version, fastpatch::code_version_on);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(cuda_version, fastpatch::cuda_version);
