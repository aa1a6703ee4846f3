#include "kernels/device.h"

namespace fastpatch {
namespace {

__global__ void never_launched() {}

}  // namespace

cudaError_t check_device() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, never_launched);
}

}  // namespace fastpatch
