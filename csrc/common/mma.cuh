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

// Tensor cores read only the top 19 bits of an fp32 value, which is TF32. Two such values hold all its precision, so
// high * high + high * low + low * high is as accurate as an fp32 product.
constexpr uint32_t kTf32Bits = 0xffffe000, kHalfTf32Unit = 0x1000;

struct Tf32Pair {
  uint32_t high, low;

  // The rounding may carry out of a NaN's bits, but `low` is then NaN.
  __device__ explicit Tf32Pair(uint32_t fp32_bits) {
    high = (fp32_bits + kHalfTf32Unit) & kTf32Bits;
    low = __float_as_uint(__uint_as_float(fp32_bits) - __uint_as_float(high));
  }
};

// c[16 x 8] += a[16 x 16] b[16 x 8], or half as deep in fp32.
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

// Tensor cores round their sums toward zero, and that would add up. So each product starts from nothing.
template <>
inline __device__ void mma<float>(float* c, const uint32_t* a, const uint32_t* b) {
  const Tf32Pair a0(a[0]), a1(a[1]), a2(a[2]), a3(a[3]), b0(b[0]), b1(b[1]);
  float product[4] = {};
  const auto add = [&](uint32_t Tf32Pair::* left, uint32_t Tf32Pair::* right) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(product[0]), "+f"(product[1]), "+f"(product[2]), "+f"(product[3])
        : "r"(a0.*left), "r"(a1.*left), "r"(a2.*left), "r"(a3.*left), "r"(b0.*right), "r"(b1.*right));
  };
  add(&Tf32Pair::low, &Tf32Pair::high), add(&Tf32Pair::high, &Tf32Pair::low), add(&Tf32Pair::high, &Tf32Pair::high);
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] += product[i];
}

}  // namespace fastpatch
