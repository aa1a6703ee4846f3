#include "common/group.cuh"
#include "common/mma.cuh"
#include "common/ordered.cuh"
#include "kernels/linear/routing.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 256, kMostWidth = 1024;
constexpr int kPrefetchingBlocks = 64, kPrefetchedBytes = 4 << 20;

// i * step, rounded down. It is exact at these sizes, and far quicker than a division.
__device__ int scaled(int i, float step) { return (i + 0.5f) * step; }

// One instruction on one row.
struct Execution {
  const RowInstruction& in;
  float* values;
  const float *a = values + in.a.start, *b = values + in.b.start;

  __device__ void put(int i, float value) const { values[in.result.start + i] = round_to<1>(in.dtype, {value})[0]; }

  template <class Visit>
  __device__ void for_own(int width, Visit visit) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < width; i += kThreads) visit(i);
  }

  // The functions are those of torch's own kernels, so that results have the same bits.
  __device__ float pointwise(int i) const {
    const float x = in.a.width ? a[scaled(i, in.a_step)] : in.low, y = in.b.width ? b[scaled(i, in.b_step)] : in.low;
    if (in.op == RowOp::kDivide) return x / y;
    if (in.op == RowOp::kSigmoid) return 1.f / (1.f + expf(-x));
    float result = x;
    if (in.op == RowOp::kAdd) result = x + y;
    if (in.op == RowOp::kMultiply) result = x * y;
    if (in.op == RowOp::kClamp && x == x) result = fminf(fmaxf(x, in.low), in.high);
    if (in.op == RowOp::kNot) result = x == 0.f;
    if (in.op == RowOp::kFillWhere && y != 0.f) result = in.low;
    return result;
  }

  __device__ void load_row(int row) const {
    for_own(in.result.width, [&](int i) {
      const int at = row * in.pitch + i;
      values[in.result.start + i] = in.dtype == DType::kInt64 ? float(static_cast<int64_t*>(in.data)[at])
                                                              : load_floats<1>({in.data, in.dtype}, at)[0];
    });
  }

  __device__ void store_row(int row) const {
    for_own(in.a.width, [&](int i) {
      const int at = row * in.pitch + i;
      if (in.dtype == DType::kInt64) {
        static_cast<int64_t*>(in.data)[at] = int(a[i]);
      } else {
        store_floats<1>({in.data, in.dtype}, at, {a[i]});
      }
    });
  }

  // Of a segment, by one warp.
  template <class Op, class Term>
  __device__ float reduce(int first, Op op, Term term) const {
    float total = Op::template identity<float>();
#pragma unroll 1
    for (int start = threadIdx.x % kWarpSize; start < in.segment; start += 4 * kWarpSize) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int at = start + i * kWarpSize;
        const float value = term(a[first + min(at, in.segment - 1)]);
        if (at < in.segment) total = op(total, value);
      }
    }
    return Group<>{kWarpSize}.reduce_in_warp(total, op);
  }

  __device__ void sum() const {
#pragma unroll 1
    for (int i = threadIdx.x / kWarpSize; i < in.result.width; i += kThreads / kWarpSize) {
      const float total = reduce(i * in.segment, Sum{}, [](float x) { return x; });
      if (threadIdx.x % kWarpSize == 0) put(i, total);
    }
  }

  // Each warp reduces the row for itself, which needs no barrier.
  __device__ void softmax() const {
    if (int(threadIdx.x / kWarpSize * kWarpSize) >= in.segment) return;
    const float most = reduce(0, Max{}, [](float x) { return x; });
    const float total = reduce(0, Sum{}, [&](float x) { return expf(x - most); });
    for_own(in.segment, [&](int i) { put(i, expf(a[i] - most) / total); });
  }

  // An element's place is the number of those that beat it.
  __device__ void top(uint64_t* keys) const {
    for_own(in.a.width, [&](int i) { keys[i] = ranking_key(a[i], i); });
    const int kept = scaled(in.segment, __fdividef(in.result.width, in.a.width));
    __syncthreads();
    for_own(in.a.width, [&](int i) {
      const int part = scaled(i, __fdividef(1.f, in.segment));
      const uint64_t own = keys[i], *rivals = keys + part * in.segment;
      int rank = 0;
#pragma unroll 16
      for (int rival = 0; rival < in.segment; ++rival) rank += rivals[rival] > own;
      if (rank < kept) values[in.result.start + part * kept + rank] = i - part * in.segment;
    });
  }

  __device__ float gather(int i) const {
    const int first = scaled(i, __fdividef(in.a_step, in.segment)) * in.segment;
    return b[i] >= 0 && b[i] < in.segment ? a[first + int(b[i])] : NAN;
  }

  __device__ float scatter(int i) const {
    bool is_hit = false;
#pragma unroll 4
    for (int j = 0; j < in.b.width; ++j) is_hit |= b[j] == i;
    return is_hit ? in.low : a[i];
  }

  __device__ void prefetch_experts(int part, int bytes) const {
    for_own(in.a.width, [&](int i) {
      if (a[i] >= 0 && a[i] < in.segment && (part + 1) * bytes <= in.pitch) {
        prefetch(static_cast<const char*>(in.data) + int64_t(a[i]) * in.pitch + part * bytes, bytes);
      }
    });
  }
};

// The first block of each row stores its results. The others only ask for the chosen experts' first weights in L2,
// which keeps the memory busy until the product has begun.
__global__ void __launch_bounds__(kThreads) routing_kernel(const __grid_constant__ RoutingParams p, int prefetched) {
  __shared__ RowInstruction code[kMostRowInstructions];  // each first read of a parameter waits for memory
  __shared__ __align__(16) uint64_t keys[kMostWidth];
  extern __shared__ float values[];
  if (int(threadIdx.x) < p.count) code[threadIdx.x] = p.instructions[threadIdx.x];
  const int row = blockIdx.x % p.rows, copy = blockIdx.x / p.rows;

  await_earlier_kernels();
#pragma unroll 1
  for (int number = 0; number < p.count; ++number) {
    __syncthreads();
    const RowInstruction in = code[number];
    const Execution run{in, values};
    if (in.op < RowOp::kLoad) {
      run.for_own(in.result.width, [&](int i) { run.put(i, run.pointwise(i)); });
    } else if (in.op == RowOp::kLoad) {
      run.load_row(row);
    } else if (in.op == RowOp::kStore) {
      if (copy == 0) run.store_row(row);
    } else if (in.op == RowOp::kSoftmax) {
      run.softmax();
    } else if (in.op == RowOp::kSum) {
      run.sum();
    } else if (in.op == RowOp::kTop) {
      run.top(keys);
    } else if (in.op == RowOp::kGather) {
      run.for_own(in.result.width, [&](int i) { run.put(i, run.gather(i)); });
    } else if (in.op == RowOp::kScatter) {
      run.for_own(in.result.width, [&](int i) { run.put(i, run.scatter(i)); });
    } else if (copy) {
      return run.prefetch_experts(copy - 1, prefetched);
    }
  }
}

}  // namespace

cudaError_t route(const RoutingParams& p, cudaStream_t stream) {
  int used = 0, copies = 0, prefetched = 0;
  for (int number = 0; number < p.count; ++number) {
    const RowInstruction& in = p.instructions[number];
    used = std::max(used, in.result.start + in.result.width);
    if (in.op == RowOp::kPrefetch && can_launch_early()) {
      copies = ceil_div(kPrefetchingBlocks, p.rows);
      prefetched = std::min(kPrefetchedBytes / (p.rows * in.a.width), in.pitch) / copies / 128 * 128;
    }
  }
  return launch_early_with_shared(routing_kernel, p.rows * (1 + (prefetched ? copies : 0)), kThreads,
                                  used * sizeof(float), stream, p, prefetched);
}

}  // namespace fastpatch
