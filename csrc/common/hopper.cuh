// Hopper's instructions: transaction barriers, the tensor copy engine (TMA) and warpgroup products (wgmma).
//
// Tiles in shared memory are slabs of 64 half-precision columns, 128 bytes a row, with the 128-byte swizzle that both
// the copy engine and wgmma apply. A slab starts on 1024 bytes.
#pragma once

#include <cuda.h>

#include "common/mma.cuh"

namespace fastpatch {

constexpr int kWarpgroupSize = 128;
constexpr int kSlabColumns = 64, kSlabRowBytes = 128, kSlabAlignment = 1024;

struct TransactionBarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Waits until the barrier has completed for the time numbered `use`, counting from 0.
  __device__ void wait(int use) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(use & 1)
        : "memory");
  }
};

// Passes the stages of a buffer from writers to readers, and back. Each side counts its uses from 0.
template <int kStages>
struct Ring {
  TransactionBarrier full[kStages], empty[kStages];

  __device__ void init(int writers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) full[stage].init(writers), empty[stage].init(readers);
  }
  // Waits until a stage may be written. Gives the barrier at which to arrive once it is.
  __device__ TransactionBarrier& claim(unsigned use) {
    if (use >= kStages) empty[use % kStages].wait(use / kStages - 1);
    return full[use % kStages];
  }
  __device__ void await(unsigned use) { full[use % kStages].wait(use / kStages); }
  __device__ void release(unsigned use) { empty[use % kStages].arrive(); }
};

// Makes this thread's writes to shared memory, such as initialised barriers, visible to the copy engine and to wgmma.
inline __device__ void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies the box at these coordinates, innermost first. What lies outside the tensor arrives as zeros.
inline __device__ void copy_box(void* target, const CUtensorMap& map, TransactionBarrier& done, int x, int y, int z,
                                int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Asks L2 for the box of a matrix at these coordinates.
inline __device__ void prefetch_box(const CUtensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %3}];" ::"l"(&map), "r"(x), "r"(y),
               "r"(0));
}

inline __device__ void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// The inverse of load_matrices().
inline __device__ void store_matrices(void* row, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

inline __device__ void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
inline __device__ void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int kRegisters>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A wgmma operand in shared memory. `slab_bytes` matters only to a transposed one that spans several slabs.
struct SlabDescriptor {
  uint32_t low;

  __device__ SlabDescriptor(const void* start, int slab_bytes)
      : low((shared_address(start) & 0x3ffff) >> 4 | slab_bytes >> 4 << 16) {}

  __device__ uint64_t at(int byte_offset) const {
    constexpr uint64_t kEightRowStride = 8 * kSlabRowBytes >> 4, kSwizzle128 = 1;
    return kSwizzle128 << 62 | kEightRowStride << 32 | (low + (byte_offset >> 4));
  }
};

inline __device__ void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline __device__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving accesses to these registers across a wgmma fence or wait.
template <class Word, int N>
__device__ void pin(Word (&words)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (std::is_same_v<Word, float>) {
      asm volatile("" : "+f"(words[i])::"memory");
    } else {
      asm volatile("" : "+r"(words[i])::"memory");
    }
  }
}

// clang-format off
#define FASTPATCH_BIND4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FASTPATCH_BIND16(d, i) FASTPATCH_BIND4(d, i), FASTPATCH_BIND4(d, i + 4), FASTPATCH_BIND4(d, i + 8), FASTPATCH_BIND4(d, i + 12)
#define FASTPATCH_BIND32(d, i) FASTPATCH_BIND16(d, i), FASTPATCH_BIND16(d, i + 16)
#define FASTPATCH_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FASTPATCH_FIRST30 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" FASTPATCH_TEN(1) FASTPATCH_TEN(2)
#define FASTPATCH_N64(types) "wgmma.mma_async.sync.aligned.m64n64" types " {" FASTPATCH_FIRST30 ",%30,%31}, "
#define FASTPATCH_N128(types) "wgmma.mma_async.sync.aligned.m64n128" types " {" FASTPATCH_FIRST30 \
    FASTPATCH_TEN(3) FASTPATCH_TEN(4) FASTPATCH_TEN(5) ",%60,%61,%62,%63}, "
#define FASTPATCH_FOR_TYPE(T, instruction) \
  if constexpr (std::is_same_v<T, __half>) { instruction("k16.f32.f16.f16"); } else { instruction("k16.f32.bf16.bf16"); }

// d[64 x kColumns] (+)= a[64 x 16] b^T, with b[kColumns x 16] and both operands in shared memory.
template <class T, int kColumns>
__device__ void wgmma_shared(float* d, uint64_t a, uint64_t b, bool accumulate) {
#define FASTPATCH_NARROW(type) asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;\n" FASTPATCH_N64(type) \
    "%32, %33, p, 1, 1, 0, 0; }" : FASTPATCH_BIND32(d, 0) : "l"(a), "l"(b), "r"(int(accumulate)))
#define FASTPATCH_WIDE(type) asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0;\n" FASTPATCH_N128(type) \
    "%64, %65, p, 1, 1, 0, 0; }" : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND32(d, 32) : "l"(a), "l"(b), "r"(int(accumulate)))
  if constexpr (kColumns == 64) { FASTPATCH_FOR_TYPE(T, FASTPATCH_NARROW) } else { FASTPATCH_FOR_TYPE(T, FASTPATCH_WIDE) }
#undef FASTPATCH_NARROW
#undef FASTPATCH_WIDE
}

// d[64 x kColumns] += a[64 x 16] b, with a in registers and b[16 x kColumns] in shared memory.
template <class T, int kColumns>
__device__ void wgmma_registers(float* d, const uint32_t* a, uint64_t b) {
#define FASTPATCH_NARROW(type) asm volatile(FASTPATCH_N64(type) "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;" \
    : FASTPATCH_BIND32(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define FASTPATCH_WIDE(type) asm volatile(FASTPATCH_N128(type) "{%64,%65,%66,%67}, %68, 1, 1, 1, 1;" \
    : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND32(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kColumns == 64) { FASTPATCH_FOR_TYPE(T, FASTPATCH_NARROW) } else { FASTPATCH_FOR_TYPE(T, FASTPATCH_WIDE) }
#undef FASTPATCH_NARROW
#undef FASTPATCH_WIDE
}

// d[64 x 64] (+)= a[64 x 8] b^T in TF32, with a in registers and b[64 x 8] in shared memory.
inline __device__ void wgmma_tf32(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n" FASTPATCH_N64("k8.f32.tf32.tf32") "{%32,%33,%34,%35}, %36, p, 1, 1; }"
      : FASTPATCH_BIND32(d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)));
}
// clang-format on

}  // namespace fastpatch
