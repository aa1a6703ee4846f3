#pragma once

#include <cuda_runtime.h>

namespace fastpatch {

// Whether the driver is new enough, and the library holds code, for the current GPU.
cudaError_t check_device();

}  // namespace fastpatch
