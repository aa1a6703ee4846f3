// Turns tvm-ffi tensors into what kernels take. Shapes, dtypes and devices are checked by the Python ops.
// The bindings compile as one unit, because these headers are slow to parse, so each file has a namespace of its own.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/device_guard.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include "common/dtype.h"
#include "common/heads.h"
#include "kernels/attention/block_list.h"

namespace fastpatch {

using Tensor = tvm::ffi::TensorView;
using OptionalTensor = tvm::ffi::Optional<Tensor>;

inline DType dtype_of(Tensor tensor) {
  const DLDataType type = tensor.dtype();
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLInt && type.bits == 32) return DType::kInt32;
  if (type.code == kDLInt && type.bits == 64) return DType::kInt64;
  TVM_FFI_THROW(TypeError) << "fastpatch has no kernel for dtype " << type;
  TVM_FFI_UNREACHABLE();
}

template <class T>
T* pointer(Tensor tensor) {
  return reinterpret_cast<T*>(static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset());
}

template <class T>
T* pointer(const OptionalTensor& tensor) {
  return tensor.has_value() ? pointer<T>(tensor.value()) : nullptr;
}

inline Array array(Tensor tensor) { return {pointer<void>(tensor), dtype_of(tensor)}; }
inline Array array(const OptionalTensor& tensor) { return tensor.has_value() ? array(tensor.value()) : Array{}; }

// The dtype to which a norm rounds its value before it meets the weight.
inline DType rounding_dtype(int rounding, DType input, DType weight) {
  enum Rounding { kToInput, kToWeight, kUnrounded };
  return rounding == kToInput ? input : rounding == kToWeight ? weight : DType::kFloat32;
}

// An axis of one element may have any stride, which must not count against alignment.
inline int64_t stride(Tensor tensor, int axis) { return tensor.size(axis) > 1 ? tensor.stride(axis) : 0; }

inline HeadArray heads_of(Tensor x) { return {pointer<void>(x), stride(x, 0), stride(x, 1), stride(x, 2)}; }

inline BlockLists lists_of(Tensor lists) { return {pointer<int>(lists), int(lists.size(3))}; }
inline BlockLists lists_of(const OptionalTensor& lists) {
  return lists.has_value() ? lists_of(lists.value()) : BlockLists{};
}

// Of a tensor that is contiguous, or a matrix with strided rows.
inline int64_t row_stride(Tensor x) { return x.ndim() == 2 ? stride(x, 0) : x.size(-1); }

// Runs `enqueue(stream)` on the GPU that holds `tensor` and on the framework's current stream there.
template <class Enqueue>
void launch_on_device_of(Tensor tensor, const char* name, Enqueue enqueue) {
  const DLDevice device = tensor.device();
  const tvm::ffi::CUDADeviceGuard guard(device.device_id);
  const cudaError_t status =
      enqueue(static_cast<cudaStream_t>(TVMFFIEnvGetStream(device.device_type, device.device_id)));
  if (status != cudaSuccess) {
    TVM_FFI_THROW(RuntimeError) << "fastpatch could not launch " << name << ": " << cudaGetErrorString(status);
  }
}

}  // namespace fastpatch
