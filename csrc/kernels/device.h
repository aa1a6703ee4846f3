#pragma once

#include <cuda_runtime.h>

namespace fastpatch {

// The targets that the library was compiled for, in nvcc's names, with spaces between them.
const char* built_architectures();

// Whether the driver is new enough, and the library holds code, for the current GPU.
cudaError_t check_device();

// The compute capability, times ten, that the current GPU's code was written for.
int code_version();

// Whether kernels on the current GPU may start while the one before them drains. That takes code built for Hopper or
// later, which alone can wait for it, and a CUDA that can capture such a launch in a graph.
bool can_launch_early();

}  // namespace fastpatch
