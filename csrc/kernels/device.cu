#include "kernels/device.h"

namespace fastpatch {
namespace {

__global__ void never_launched() {}

}  // namespace

const char* built_architectures() { return FASTPATCH_ARCHITECTURES; }

cudaError_t check_device() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, never_launched);
}

int code_version() {
  cudaFuncAttributes attributes = {};
  cudaFuncGetAttributes(&attributes, never_launched);
  return attributes.ptxVersion;
}

bool can_launch_early() {
  thread_local int known_device = -1;
  thread_local bool answer = false;
  int device = 0, driver = 0;
  cudaGetDevice(&device);
  if (device != known_device) {
    cudaDriverGetVersion(&driver);
    known_device = device;
    answer = code_version() >= 90 && driver >= 12030 && CUDART_VERSION >= 12030;
  }
  return answer;
}

}  // namespace fastpatch
