// Element types, as the host names them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fastpatch {

enum class DType : int { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

__host__ __device__ constexpr int size_of(DType dtype) {
  return dtype == DType::kInt64 ? 8 : dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 4;
}

// Memory whose element type is known only at run time. `data` is null for an absent operand.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  __host__ __device__ explicit operator bool() const { return data != nullptr; }
};

}  // namespace fastpatch
