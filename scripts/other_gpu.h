// other_gpu.py puts this before each source file, so that the library takes the GPU for another card.
#pragma once

#include <cuda_runtime_api.h>

inline cudaError_t attribute_of_card(int* value, cudaDeviceAttr attribute, int device) {
  const cudaError_t status = cudaDeviceGetAttribute(value, attribute, device);
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = CARD_CAPABILITY / 10;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = CARD_CAPABILITY % 10;
  if (attribute == cudaDevAttrMultiProcessorCount) *value = CARD_MULTIPROCESSORS;
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin && *value > CARD_SHARED_BYTES) *value = CARD_SHARED_BYTES;
  return status;
}

#define cudaDeviceGetAttribute attribute_of_card
