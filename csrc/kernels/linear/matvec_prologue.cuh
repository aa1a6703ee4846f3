// What precedes a matrix-vector product: a block copies rows of x to shared memory, and normalises them there.
#pragma once

#include "common/group.cuh"
#include "kernels/linear/matvec_memory.cuh"

namespace fastpatch {

constexpr int kPrologueBarrier = 1;

// Shared memory holds each warp's part of three reductions, the rows of x, and then the norms' operands. In bytes.
struct StageShape {
  static constexpr int kMostRows = 8, kMostRowWarps = 8;
  static constexpr int kReductionBytes = kMostRows * kMostRowWarps * sizeof(float), kSumBytes = 3 * kReductionBytes;

  int rows = 0, warps = 0, row_warps = 1;
  int row_bytes = 0, padded_bytes = 0, pitch = 0;
  int weight = 0, bias = 0, sandwich_weight = 0, residual = 0;  // from the first row of x
  int bytes = 0;
  int swizzle = 0;  // 32 swaps the pairs of packs in every other 128 bytes of x, for lanes that read 64 bytes apart
  float per_input = 0.f;

  StageShape() = default;

  // Zeros pad a row to a multiple of `run` inputs. `skew` moves neighbouring rows to different banks.
  StageShape(const MatvecParams& p, int rows, int warps, int run, int skew) : rows(rows), warps(warps) {
    row_bytes = p.inputs * size_of(p.x.dtype), padded_bytes = ceil_div(p.inputs, run) * run * size_of(p.x.dtype);
    pitch = padded_bytes + skew, per_input = 1.f / p.inputs;
    row_warps = std::min<int>(warps / rows, ceil_div(row_bytes, 16 * kWarpSize));
    if (p.has_prologue()) row_warps = std::min(row_warps, kMostRowWarps);
    weight = rows * pitch;
    bias = weight + (p.norm.weight ? row_bytes : 0);
    sandwich_weight = bias + (p.norm.bias ? row_bytes : 0);
    residual = sandwich_weight + (p.sandwich.norm.weight ? row_bytes : 0);
    bytes = kSumBytes + residual + (p.sandwich.norm.weight ? rows * pitch : 0);
  }
};

// The block's first `shape.warps` warps all take part. A thread keeps to the same packs of one row throughout.
template <class T>
class Stage {
 public:
  // For the rows of x from `first_row` on.
  __device__ Stage(const MatvecParams& p, const StageShape& shape, Shared shared, int first_row)
      : p(p), shape(shape), staged(shared + StageShape::kSumBytes) {
    row = unsigned(warp_index()) / shape.row_warps;
    const int thread = threadIdx.x - row * shape.row_warps * kWarpSize;
    first = row < shape.rows ? thread * 16 : shape.padded_bytes;
    start = (first_row + row) * shape.row_bytes;
    x = row_at(row).pinned();
    parts = (shared + min(row, shape.rows - 1) * StageShape::kMostRowWarps * sizeof(float)).pinned();
  }

  __device__ Shared row_at(int index) const { return staged + index * shape.pitch; }

  // All that needs no earlier kernel to have ended.
  __device__ void prepare() const {
    if (row == 0) {
      for_own_packs([&](int at) {
        if (p.norm.weight) copy(staged + shape.weight, p.norm.weight, at);
        if (p.norm.bias) copy(staged + shape.bias, p.norm.bias, at);
        if (p.sandwich.norm.weight) copy(staged + shape.sandwich_weight, p.sandwich.norm.weight, at);
      });
    }
#pragma unroll 1
    for (int at = shape.row_bytes + first; at < shape.padded_bytes; at += stride()) own(at).write(Words{});
    if (const int part = first / 16; row < shape.rows && part >= shape.row_warps && part < StageShape::kMostRowWarps) {
#pragma unroll
      for (int i = 0; i < 3; ++i) (parts + (i * StageShape::kReductionBytes + part * 4)).as<float>() = 0.f;
    }
  }

  // With `writes`, this block also stores the norms' outputs.
  __device__ void fill(bool writes) const {
    const MatvecSandwich& sandwich = p.sandwich;
    for_own_packs([&](int at) { copy(own(at) + -at, static_cast<const char*>(p.x.data) + start, at); });
    if (sandwich.norm.weight) {
      for_own_packs([&](int at) { copy(x + shape.residual, static_cast<const char*>(sandwich.residual) + start, at); });
    }
    wait_for_copies();
    const auto publish = [&](void* matrix, int at, const Pack<T, N>& pack) {
      if (writes) store(reinterpret_cast<T*>(static_cast<char*>(matrix) + (start + at)), pack);
    };
    if (const MatvecNorm& norm = sandwich.norm; norm.weight) {
      const float inverse_rms = rsqrtf(mean_of(0, [](auto value) { return value * value; }) + norm.eps);
      for_own_packs([&](int at) {
        const auto y = narrow<T>(weigh(norm, read(own(at)) * inverse_rms, staged + (shape.sandwich_weight + at)));
        const auto total = narrow<T>(widen(y) + read(x + (shape.residual + at)));
        own(at).write(total);
        publish(norm.out, at, y), publish(sandwich.total, at, total);
      });
    }
    if (const MatvecNorm& norm = p.norm; norm.weight) {
      const float mean = norm.center ? mean_of(1, [](auto value) { return value; }) : 0.f;
      const auto square = [&](auto value) { return (value + -mean) * (value + -mean); };
      const float inverse_rms = rsqrtf(mean_of(2, square) + norm.eps);
      for_own_packs([&](int at) {
        Floats<N> value = weigh(norm, (read(own(at)) + -mean) * inverse_rms, staged + (shape.weight + at));
        if (norm.bias) value = value + read(staged + (shape.bias + at));
        const auto y = narrow<T>(value);
        own(at).write(y);
        publish(norm.out, at, y);
      });
    }
    sync_warps<kPrologueBarrier>(shape.warps);
  }

 private:
  static constexpr int N = kPackSize<T>;

  __device__ Shared own(int at) const { return x + (at ^ (at >> 2 & shape.swizzle)); }
  __device__ int stride() const { return shape.row_warps * kWarpSize * 16; }

  template <class Visitor>
  __device__ void for_own_packs(Visitor visit) const {
#pragma unroll 1
    for (int at = first; at < shape.row_bytes; at += stride()) visit(at);
  }

  static __device__ void copy(Shared target, const void* source, int at) {
    copy_async(&(target + at).as<char>(), static_cast<const char*>(source) + at, true);
  }

  static __device__ Floats<N> read(Shared place) { return widen(place.read<N, T>()); }

  static __device__ Floats<N> weigh(const MatvecNorm& norm, Floats<N> value, Shared weight) {
    if (norm.rounds_before_weight) value = widen(narrow<T>(value));
    return value * (read(weight) + norm.weight_offset);
  }

  // Of term(x) over this thread's row. Its barrier also shows every thread the norms' weights.
  template <class Term>
  __device__ float mean_of(int reduction, Term term) const {
    Floats<4> sums = {};
    for_own_packs([&](int at) {
      const Floats<N> terms = term(read(own(at)));
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i % 4] += terms[i];
    });
    const float sum = Group<>{kWarpSize}.reduce_in_warp(sum_of(sums), Sum{});
    const Shared all = parts + reduction * StageShape::kReductionBytes;
    if (row < shape.rows && first % (16 * kWarpSize) == 0) (all + first / (16 * kWarpSize) * 4).as<float>() = sum;
    sync_warps<kPrologueBarrier>(shape.warps);
    return sum_of(all.read<4, float>() + (all + 16).read<4, float>()) * shape.per_input;
  }

  const MatvecParams& p;
  const StageShape& shape;
  Shared staged, x, parts;
  int row;
  unsigned first, start;  // the thread's first byte in its row, and the row's in a matrix
};

}  // namespace fastpatch
