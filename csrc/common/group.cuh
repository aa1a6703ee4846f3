// All-reduce and prefix sum over a group of threads.
//
// CUB and cooperative groups fix a group's size at compile time and have no strided groups, so each row width
// would need its own kernel. These take the shape at run time, and fold to the same shuffles when it is constant.
// Their headers would also add seconds to the compile of every file.
#pragma once

#include "common/launch.cuh"
#include "common/operators.cuh"
#include "common/shuffle.cuh"

namespace fastpatch {

// How the warps of one tile wait for each other.
enum class Barrier {
  kBlock,  // if a tile is wider than a warp, the whole block takes part
  kNamed,  // each tile has its own barrier; a 16th tile borrows the one that __syncthreads uses
};

// A one-dimensional block is cut into tiles of `size * stride` consecutive threads. A tile holds `stride` groups,
// each of `size` threads that lie `stride` apart: with stride 1 a group is a row of threads, otherwise a column.
// Both numbers are powers of two. Every thread of a tile, and of a warp, must take part in each call.
//
// `scratch` is shared memory for scratch_size(block size, stride) values, untouched if a tile fits in a warp.
// Call sync() before using the same scratch again.
template <Barrier kBarrier = Barrier::kBlock>
struct Group {
  int size;
  int stride = 1;

  __device__ int span() const { return size * stride; }
  __device__ int tile() const { return divide(threadIdx.x, span()); }
  __device__ int tiles_per_block() const { return divide(blockDim.x, span()); }
  __device__ int column() const { return threadIdx.x & (stride - 1); }
  __device__ int rank() const { return divide(threadIdx.x, stride) & (size - 1); }

  __device__ void sync() const {
    if (span() <= kWarpSize) return;
    if constexpr (kBarrier == Barrier::kBlock) {
      __syncthreads();
    } else {
      asm volatile("bar.sync %0, %1;" ::"r"((tile() + 1) % 16), "r"(span()) : "memory");
    }
  }

  // Every member gets the same result, and the order of combination is fixed.
  template <class T, class Op>
  __device__ T all_reduce(T value, Op op, T* scratch) const {
    value = reduce_in_warp(value, op);
    if (span() <= kWarpSize) return value;
    publish(value, lane() < stride, scratch);
    return gather(0, parts(), op, scratch);
  }

  // All that a tile within one warp needs.
  template <class T, class Op>
  __device__ T reduce_in_warp(T value, Op op) const {
#pragma unroll
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      if (offset >= stride && offset < span()) value = op(value, from_lane_xor(value, offset));
    }
    return value;
  }

  // The sum over ranks up to and including this one; with `reverse`, from this one on. Also gives the group's total.
  template <class T>
  __device__ T inclusive_sum(T value, bool reverse, T& total, T* scratch) const {
    const int lanes = min(span(), kWarpSize), position = lane() & (lanes - 1);
    total = reduce_in_warp(value, Sum{});
    for (int offset = stride; offset < lanes; offset *= 2) {
      const int source = reverse ? position + offset : position - offset;
      const T other = from_lane(value, (lane() - position + source) & (kWarpSize - 1));
      if (source >= 0 && source < lanes) value += other;
    }
    if (span() <= kWarpSize) return value;
    publish(total, lane() < stride, scratch);
    total = gather(0, parts(), Sum{}, scratch);
    const int part = divide(threadIdx.x & (span() - 1), max(stride, kWarpSize));
    return value + (reverse ? gather(part + 1, parts(), Sum{}, scratch) : gather(0, part, Sum{}, scratch));
  }

 private:
  static __device__ int divide(int n, int power_of_two) { return n >> (31 - __clz(power_of_two)); }
  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  // A part is the members of one group that share a warp.
  __device__ int parts() const { return divide(span(), max(stride, kWarpSize)); }

  template <class T>
  __device__ void publish(T value, bool leads_part, T* scratch) const {
    if (leads_part) scratch[threadIdx.x / kWarpSize * min(stride, kWarpSize) + lane()] = value;
    sync();
  }

  // Combines this group's published parts in [first, last). The members of a part share the reading.
  template <class T, class Op>
  __device__ T gather(int first, int last, Op op, const T* scratch) const {
    const T* mine = scratch + tile() * parts() * stride + column();
    const int readers = max(divide(kWarpSize, stride), 1);
    T value = Op::template identity<T>();
#pragma unroll 1
    for (int part = first + divide(lane(), stride); part < last; part += readers) {
      value = op(value, mine[part * stride]);
    }
    return reduce_in_warp(value, op);
  }
};

__host__ __device__ constexpr int scratch_size(int block_size, int stride) {
  return block_size / kWarpSize * (stride < kWarpSize ? stride : kWarpSize);
}

}  // namespace fastpatch
