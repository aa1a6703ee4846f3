// Describes a tensor of half-precision values to Hopper's copy engine, which delivers it in slabs.
#pragma once

#include <cudaTypedefs.h>

#include <algorithm>

#include "common/heads.h"
#include "common/hopper.cuh"

namespace fastpatch {

// The driver's function is fetched through the runtime, so that the library loads where there is no driver.
inline PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

// The encoder needs a context, which a thread that has made no CUDA call yet lacks.
inline void require_context() {
  int device = 0;
  cudaGetDevice(&device);
  cudaSetDevice(device);
}

// In bytes. An axis of one element has a stride of 0, which the encoder refuses.
inline cuuint64_t stride_bytes(int64_t stride) { return std::max<int64_t>(2 * stride, 16); }

// The axes begin with the columns and the rows. A box is `box_rows` rows of one slab.
template <int kAxes>
bool describe_axes(CUtensorMap& map, void* data, const cuuint64_t (&sizes)[kAxes],
                   const cuuint64_t (&strides)[kAxes - 1], int box_rows) {
  const cuuint32_t box[] = {kSlabColumns, cuuint32_t(box_rows), 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const auto encode = tensor_map_encoder();
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kAxes, data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// Of a [batch, heads, rows, columns] array.
inline bool describe(CUtensorMap& map, const HeadArray& array, int batch, int heads, int rows, int columns,
                     int box_rows) {
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(heads), cuuint64_t(batch)};
  const cuuint64_t strides[] = {stride_bytes(array.token_stride), stride_bytes(array.head_stride),
                                stride_bytes(array.batch_stride)};
  return describe_axes(map, array.data, sizes, strides, box_rows);
}

}  // namespace fastpatch
