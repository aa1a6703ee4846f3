// The lists of key blocks that sparse attention visits.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fastpatch {

constexpr int kListKeys = 64, kListQueries = 128;  // in a block, and in the tile that shares a list

// Each list holds the number of blocks that are kept, the number visible, and the kept ones in rising order.
struct BlockLists {
  static constexpr int kHeader = 2;

  int* data;   // null for dense attention
  int stride;  // even

  __host__ __device__ int room() const { return stride - kHeader; }
  __host__ __device__ int* operator[](int64_t list) const { return data + list * stride; }
};

}  // namespace fastpatch
