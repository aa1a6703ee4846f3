// The tensor-core and asynchronous-copy instructions of sm_80 and later.
#pragma once

#include "common/pack.cuh"

namespace fastpatch {

inline __device__ uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

// Copies 16 bytes to shared memory, or writes zeros without reading.
inline __device__ void copy_async(void* target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

inline __device__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Asks for a range in L2, on Hopper and later. Both arguments are multiples of 16.
inline __device__ void prefetch(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

// Loads four 8 x 8 matrices. Lanes 8i to 8i + 7 give the rows of matrix i.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&words)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Of an 8 x 8 matrix that a warp holds as load_matrices() leaves it.
inline __device__ uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]
template <class T>
__device__ void mma(float* c, const uint32_t* a, const uint32_t* b) {
#define FASTPATCH_MMA(type)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    FASTPATCH_MMA("f16");
  } else {
    FASTPATCH_MMA("bf16");
  }
#undef FASTPATCH_MMA
}

}  // namespace fastpatch
