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

// Of a [batch, heads, rows, columns] array. A box is `box_rows` rows of one slab.
inline bool describe(CUtensorMap& map, const HeadArray& array, int batch, int heads, int rows, int columns,
                     int box_rows) {
  const auto bytes = [](int64_t stride) { return cuuint64_t(std::max<int64_t>(2 * stride, 16)); };  // 0 on an axis of 1
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(heads), cuuint64_t(batch)};
  const cuuint64_t strides[] = {bytes(array.token_stride), bytes(array.head_stride), bytes(array.batch_stride)};
  const cuuint32_t box[] = {kSlabColumns, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  const auto encode = tensor_map_encoder();
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace fastpatch
