// Host-side helpers for choosing a launch shape and a template instance.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <set>
#include <type_traits>

#include "common/dtype.h"
#include "kernels/device.h"

namespace fastpatch {

constexpr int kWarpSize = 32;
constexpr int kMaxBlockSize = 1024;

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The smallest power of two that is at least `n`, or `limit` (a power of two) if that is smaller.
constexpr int power_of_two_for(int64_t n, int limit) {
  int power = 1;
  while (power < n && power < limit) power *= 2;
  return power;
}

// Kernels use only the x axis, whose limit is 2^31 - 1. A larger count becomes a launch error.
inline unsigned grid_of(int64_t blocks) { return blocks <= INT32_MAX ? unsigned(blocks) : 0; }

// Whether 16-byte accesses reach the start of every row.
template <class... Strides>
bool is_vectorizable(Array array, Strides... strides) {
  return reinterpret_cast<uintptr_t>(array.data) % 16 == 0 && ((strides * size_of(array.dtype) % 16 == 0) && ...);
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// On this GPU, and among those in `seen`. Setting an attribute again takes as long as a launch.
using KernelSet = std::set<std::pair<const void*, int>>;
template <class Kernel>
bool is_new(KernelSet& seen, Kernel kernel) {
  int device = 0;
  cudaGetDevice(&device);
  return seen.emplace(reinterpret_cast<const void*>(kernel), device).second;
}

// A multiprocessor must drain to give shared memory a larger share, and meanwhile the next kernel cannot start early.
template <class Kernel>
void leave_room_for_the_next(Kernel kernel) {
  thread_local KernelSet seen;
  if (is_new(seen, kernel)) cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50);
}

// Past 48 KB a kernel must ask for dynamic shared memory, on each GPU. It asks for all there is, so that another
// thread's smaller launch cannot lower the limit under this one.
template <class Kernel>
void allow_all_shared(Kernel kernel) {
  thread_local KernelSet seen;
  if (!is_new(seen, kernel)) return;
  cudaFuncAttributes attributes = {};
  cudaFuncGetAttributes(&attributes, kernel);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - attributes.sharedSizeBytes);
}

template <class... Parameters, class... Arguments>
cudaError_t launch_with_shared(void (*kernel)(Parameters...), unsigned grid, int block, int bytes, cudaStream_t stream,
                               const Arguments&... arguments) {
  allow_all_shared(kernel);
  kernel<<<grid, block, bytes, stream>>>(arguments...);
  return cudaGetLastError();
}

// A kernel that goes through launch_early() calls this before it touches global memory.
inline __device__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one's wait has ended, and so while any earlier kernel may still be running.
inline __device__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Hides the latency of the launch behind the previous kernel.
template <class... Parameters, class... Arguments>
cudaError_t launch_early_with_shared(void (*kernel)(Parameters...), unsigned grid, int block, size_t bytes,
                                     cudaStream_t stream, const Arguments&... arguments) {
  if (bytes > 44 * 1024) allow_all_shared(kernel);  // static shared memory counts too
  cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {dim3(grid), dim3(block), bytes, stream, &early, can_launch_early() ? 1u : 0u};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return cudaGetLastError();
}

template <class Kernel, class... Arguments>
cudaError_t launch_early(Kernel kernel, unsigned grid, int block, cudaStream_t stream, const Arguments&... arguments) {
  return launch_early_with_shared(kernel, grid, block, 0, stream, arguments...);
}

template <class T>
struct TypeTag {
  using type = T;
};

template <class Visitor>
cudaError_t dispatch_half(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat16) return visit(TypeTag<__half>{});
  if (dtype == DType::kBFloat16) return visit(TypeTag<__nv_bfloat16>{});
  return cudaErrorInvalidValue;
}

template <class Visitor>
cudaError_t dispatch_float(DType dtype, Visitor visit) {
  return dtype == DType::kFloat32 ? visit(TypeTag<float>{}) : dispatch_half(dtype, visit);
}

template <class Visitor>
cudaError_t dispatch_number(DType dtype, Visitor visit) {
  if (dtype == DType::kInt32) return visit(TypeTag<int32_t>{});
  if (dtype == DType::kInt64) return visit(TypeTag<int64_t>{});
  return dispatch_float(dtype, visit);
}

// Calls `visit` with the listed constant that equals `value`.
template <auto... kValues, class T, class Visitor>
cudaError_t dispatch_value(T value, Visitor visit) {
  cudaError_t status = cudaErrorInvalidValue;
  ((value == kValues ? void(status = visit(std::integral_constant<T, kValues>{})) : void()), ...);
  return status;
}

}  // namespace fastpatch
