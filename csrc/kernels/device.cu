#include "kernels/device.h"

namespace fastpatch {
namespace {

__global__ void never_launched() {}

}  // namespace

cudaError_t check_device() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, never_launched);
}

bool can_launch_early() {
  thread_local int known_device = -1;
  thread_local bool answer = false;
  int device = 0, driver = 0;
  cudaGetDevice(&device);
  if (device != known_device) {
    cudaFuncAttributes attributes = {};
    cudaFuncGetAttributes(&attributes, never_launched);
    cudaDriverGetVersion(&driver);
    known_device = device;
    answer = attributes.ptxVersion >= 90 && driver >= 12030 && CUDART_VERSION >= 12030;
  }
  return answer;
}

}  // namespace fastpatch
