// The warpgroup products that only the forward attention kernel needs.
#pragma once

#include "common/hopper.cuh"

namespace fastpatch {

// clang-format off
// d[64 x kColumns] (+)= a[64 x 16] b^T, with a in registers and b[kColumns x 16] in shared memory.
template <class T, int kColumns>
__device__ void wgmma_scores(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
#define FASTPATCH_NARROW(type) asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n" FASTPATCH_N64(type) \
    "{%32,%33,%34,%35}, %36, p, 1, 1, 0; }" : FASTPATCH_BIND32(d, 0) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)))
#define FASTPATCH_WIDE(type) asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0;\n" FASTPATCH_N128(type) \
    "{%64,%65,%66,%67}, %68, p, 1, 1, 0; }" : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND32(d, 32) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)))
  if constexpr (kColumns == 64) { FASTPATCH_FOR_TYPE(T, FASTPATCH_NARROW) } else { FASTPATCH_FOR_TYPE(T, FASTPATCH_WIDE) }
#undef FASTPATCH_NARROW
#undef FASTPATCH_WIDE
}

// Like wgmma_registers(), for 96 columns too. Those are a slab and a half.
template <class T, int kColumns>
__device__ void wgmma_values(float* d, const uint32_t* a, uint64_t b) {
#define FASTPATCH_N96(type) asm volatile("wgmma.mma_async.sync.aligned.m64n96" type " {" FASTPATCH_FIRST30 \
    FASTPATCH_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47}, {%48,%49,%50,%51}, %52, 1, 1, 1, 1;" \
    : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND16(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kColumns == 96) { FASTPATCH_FOR_TYPE(T, FASTPATCH_N96) } else { wgmma_registers<T, kColumns>(d, a, b); }
#undef FASTPATCH_N96
}
// clang-format on

}  // namespace fastpatch
