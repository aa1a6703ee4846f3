#include "kernels/rope.h"

#include <cstdlib>

#include "common/group.cuh"

namespace fastpatch {
namespace {

constexpr int kMaxRopeBlock = 256;

// Rotates the pairs (a[i], b[i]). Each element has its own cosine and sine, as in the stock tables.
template <int N>
__device__ void rotate(Floats<N>& a, Floats<N>& b, const Floats<N> (&cos)[2], const Floats<N> (&sin)[2], bool transposed) {
  const Floats<N> rotated_a = a * cos[0] + b * (transposed ? sin[1] : sin[0] * -1.f);
  b = b * cos[1] + a * (transposed ? sin[0] * -1.f : sin[1]);
  a = rotated_a;
}

template <int N>
__device__ void rotate_neighbours(Floats<N>& x, const Floats<N>& cos, const Floats<N>& sin, bool transposed) {
#pragma unroll
  for (int i = 0; i + 1 < N; i += 2) {
    Floats<1> a{x[i]}, b{x[i + 1]};
    rotate<1>(a, b, {{cos[i]}, {cos[i + 1]}}, {{sin[i]}, {sin[i + 1]}}, transposed);
    x[i] = a[0], x[i + 1] = b[0];
  }
}

// The inverse RMS of a token's queries and of its keys. The rotation then finds them in cache.
template <class T, int N>
__device__ Floats<2> inverse_rms_of_all_heads(const RopeParams& p, int64_t token) {
  __shared__ Floats<2> scratch[scratch_size(kMaxRopeBlock, 1)];
  const auto mean_square = [&](const RopeOperand& operand) {
    const int width = operand.heads * p.head_size;
    float total = 0.f;
#pragma unroll 4
    for (int i = threadIdx.x * N; i < width; i += blockDim.x * N) {
      const Floats<N> x = widen(load<N>(static_cast<const T*>(operand.x.data) + token * operand.token_stride + i));
      add_elements(total, x * x);
    }
    return total / width;
  };
  const Floats<2> means = Group<>{int(blockDim.x)}.all_reduce(Floats<2>{mean_square(p.q), mean_square(p.k)}, Sum{}, scratch);
  return {rsqrtf(means[0] + p.eps), rsqrtf(means[1] + p.eps)};
}

// A block takes a token, and a group of threads one head after another. A thread holds two packs: partners in the
// rotation, or else neighbours. Its cosines and sines serve all its heads.
template <class T, class Table, int N>
__global__ void __launch_bounds__(kMaxRopeBlock) rope_kernel(const __grid_constant__ RopeParams p, int group_size) {
  constexpr int kHeadsInFlight = 2;
  const int64_t token = blockIdx.x;
  const Group<> group{group_size};
  const int heads = p.q.heads + p.k.heads;
  const bool rotates = 2 * N * group.rank() < p.rotated, apart = rotates && !p.interleaved;
  const int first_column = (apart ? 1 : 2) * N * group.rank();
  const int columns[2] = {first_column, first_column + (apart ? p.rotated / 2 : N)};

  Pack<Table, N> cos[2] = {}, sin[2] = {};
  if (rotates) {
    const int64_t row = unsigned(token) % unsigned(p.table_rows) * int64_t(p.rotated);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      cos[side] = load<N>(static_cast<const Table*>(p.cos.data) + row + columns[side]);
      sin[side] = load<N>(static_cast<const Table*>(p.sin.data) + row + columns[side]);
    }
  }
  const Floats<2> token_inverse_rms = p.norm == RopeNorm::kAllHeads ? inverse_rms_of_all_heads<T, N>(p, token) : Floats<2>{};

  for (int first = 0; first < heads; first += kHeadsInFlight * group.tiles_per_block()) {
    // Calls visit(slot, side, operand, offset within the token) for each pack that exists.
    const auto for_packs_of = [&](int slot, auto visit) {
      const int head = first + slot * group.tiles_per_block() + group.tile();
      const bool is_key = head >= p.q.heads;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (head < heads && columns[side] < p.head_size) {
          visit(side, is_key, is_key ? p.k : p.q, (is_key ? head - p.q.heads : head) * p.head_size + columns[side]);
        }
      }
    };
    Pack<T, N> packs[kHeadsInFlight][2] = {};
#pragma unroll
    for (int slot = 0; slot < kHeadsInFlight; ++slot) {
      for_packs_of(slot, [&](int side, bool, const RopeOperand& operand, int offset) {
        packs[slot][side] = load<N>(static_cast<const T*>(operand.x.data) + token * operand.token_stride + offset);
      });
    }
#pragma unroll
    for (int slot = 0; slot < kHeadsInFlight; ++slot) {
      Floats<N> x[2] = {widen(packs[slot][0]), widen(packs[slot][1])};
      if (p.norm != RopeNorm::kNone) {
        float squares = 0.f;
        add_elements(squares, x[0] * x[0] + x[1] * x[1]);
        const float head_inverse_rms = rsqrtf(group.reduce_in_warp(squares, Sum{}) / p.head_size + p.eps);
        for_packs_of(slot, [&](int side, bool is_key, const RopeOperand& operand, int offset) {
          const bool each = p.norm == RopeNorm::kEachHead;
          x[side] = round_to(p.rounding, x[side] * (each ? head_inverse_rms : is_key ? token_inverse_rms[1] : token_inverse_rms[0]));
          if (operand.weight) x[side] = x[side] * (load_floats<N>(operand.weight, each ? columns[side] : offset) + p.weight_offset);
        });
      }
      if (rotates && N > 1 && p.interleaved) {
#pragma unroll
        for (int side = 0; side < 2; ++side) rotate_neighbours(x[side], widen(cos[side]), widen(sin[side]), p.transposed);
      } else if (rotates) {
        rotate<N>(x[0], x[1], {widen(cos[0]), widen(cos[1])}, {widen(sin[0]), widen(sin[1])}, p.transposed);
      }
      for_packs_of(slot, [&](int side, bool, const RopeOperand& operand, int offset) {
        store_floats(operand.out, token * operand.heads * p.head_size + offset, x[side]);
      });
    }
  }
}

template <class T, class Table, int N>
cudaError_t launch(const RopeParams& p, cudaStream_t stream) {
  const int group_size = power_of_two_for(ceil_div(p.head_size, 2 * N), 2 * kMaxRopeBlock);
  if (group_size > (p.norm == RopeNorm::kEachHead ? kWarpSize : kMaxRopeBlock)) return cudaErrorInvalidValue;
  // Few tokens want many threads each. Many want small blocks, whose last round of heads wastes little.
  const int wanted = getenv("FP_ROPE") ? atoi(getenv("FP_ROPE")) : p.tokens < 512 ? kMaxRopeBlock : 64;
  rope_kernel<T, Table, N><<<grid_of(p.tokens), std::max(wanted, group_size), 0, stream>>>(p, group_size);
  return cudaGetLastError();
}

}  // namespace

cudaError_t rope(const RopeParams& p, cudaStream_t stream) {
  const auto aligned = [&](const RopeOperand& operand) {
    return is_vectorizable(operand.x, operand.token_stride, p.head_size, p.rotated / 2) && is_vectorizable(operand.weight);
  };
  const bool vectorizable = aligned(p.q) && aligned(p.k) && is_vectorizable(p.cos) && is_vectorizable(p.sin);
  return dispatch_float(p.q.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (p.cos.dtype == DType::kFloat32) return vectorizable ? launch<T, float, kPackSize<T>>(p, stream) : launch<T, float, 1>(p, stream);
    return vectorizable ? launch<T, T, kPackSize<T>>(p, stream) : launch<T, T, 1>(p, stream);
  });
}

}  // namespace fastpatch
