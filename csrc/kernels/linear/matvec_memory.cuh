// The loads, prefetches and barriers of a matrix-vector product.
#pragma once

#include "common/launch.cuh"
#include "common/mma.cuh"
#include "common/shuffle.cuh"
#include "kernels/linear/matvec.h"

namespace fastpatch {

using Words = Pack<uint32_t, 4>;

// Evicting weights first leaves activations in L2, which gains 1 to 2% on an H200. Unless `wanted`, `bits` stay.
inline __device__ void load_weights(Words& bits, bool wanted, const void* source) {
#if __CUDA_ARCH__ >= 800
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], %6; }"
               : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
               : "l"(source), "r"(int(wanted)), "l"(policy));
#endif
}

// A place in shared memory. With a pointer, the compiler works out the block's window again before most accesses.
struct Shared {
  uint32_t address;

  __device__ Shared operator+(int bytes) const { return {address + bytes}; }

  // Keeps the compiler from computing the address again later, when the block is waited for. For a whole warp.
  __device__ Shared pinned() const { return {from_lane(address, threadIdx.x % kWarpSize)}; }

  template <class Value>
  __device__ Value& as() const {
    return *static_cast<Value*>(__cvta_shared_to_generic(address));
  }
  template <int N, class T>
  __device__ Pack<T, N> read() const {
    return load<N>(&as<T>());
  }
  template <int N, class T>
  __device__ void write(const Pack<T, N>& pack) const {
    store(&as<T>(), pack);
  }

  // Zeros unless `wanted`.
  __device__ Words read_if(bool wanted) const {
    Words bits = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
                 : "r"(address), "r"(int(wanted)));
    return bits;
  }
};

// As a value that the compiler knows to be the same for the whole warp.
inline __device__ int warp_index() { return from_lane(threadIdx.x / kWarpSize, 0); }

inline __device__ float sum_of(const Floats<4>& some) { return (some[0] + some[1]) + (some[2] + some[3]); }

inline __device__ void copy_word_async(void* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

inline __device__ void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The threads of a group ask for a range in L2.
inline __device__ void prefetch_lines(const void* start, int bytes, int thread, int threads) {
  constexpr int kLine = 128;
#pragma unroll 1
  for (int offset = thread * kLine; offset < bytes; offset += threads * kLine) {
    prefetch_line(static_cast<const char*>(start) + offset);
  }
}

// Leaves in each of the upcoming ranges the size of one block's share.
inline void share_upcoming(MatvecParams& p, int blocks) {
  for (ByteRange& range : p.upcoming) range.size = range.size / blocks / 128 * 128;
}

// One thread asks for its block's share, which keeps the memory busy until the next launch has begun. It asks as soon
// as that holds up none of this launch's own loads.
inline __device__ void prefetch_upcoming(const MatvecParams& p) {
#pragma unroll 1
  for (int i = 0; i < kMostUpcoming && p.upcoming[i].start; ++i) {
    if (const int share = p.upcoming[i].size) prefetch(p.upcoming[i].start + blockIdx.x * share, share);
  }
}

// Unlike __syncthreads(), warps may reach it from different places in the code.
inline __device__ void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

// Among a block's first warps.
template <int kBarrier>
__device__ void sync_warps(int warps) {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "r"(warps * kWarpSize) : "memory");
}

}  // namespace fastpatch
