#include "common/group.cuh"
#include "common/mma.cuh"
#include "kernels/attention/rope.h"

namespace fastpatch {
namespace {

constexpr int kMaxRopeBlock = 384;
constexpr int kHeadsInFlight = 2;

// Rotates the pairs (a[i], b[i]). Each element has its own cosine and sine, as in the stock tables.
template <int N>
__device__ void rotate(Floats<N>& a, Floats<N>& b, const Floats<N> (&cos)[2], const Floats<N> (&sin)[2]) {
  const Floats<N> rotated_a = a * cos[0] + b * (sin[0] * -1.f);
  b = b * cos[1] + a * sin[1];
  a = rotated_a;
}

// Exchanges the odd elements of `a` with the even ones of `b`, which turns neighbours into partners, and back.
template <class T, int N>
__device__ void exchange(Pack<T, N>& a, Pack<T, N>& b) {
#pragma unroll
  for (int i = 0; i + 1 < N; i += 2) {
    const T odd = a[i + 1];
    a[i + 1] = b[i], b[i] = odd;
  }
}

// Group needs a power of two; this block is as many warps as a token fills.
__device__ Floats<2> block_sum(Floats<2> value) {
  __shared__ Floats<2> parts[kMaxRopeBlock / kWarpSize];
  const Group<> warp{kWarpSize};
  value = warp.reduce_in_warp(value, Sum{});
  if (warp.rank() == 0) parts[warp.tile()] = value;
  __syncthreads();
  return warp.reduce_in_warp(warp.rank() < warp.tiles_per_block() ? parts[warp.rank()] : Floats<2>{}, Sum{});
}

// One thread asks for the queries and cosines, and another for the keys and sines.
template <class T, class Table>
__device__ void prefetch_token(const RopeParams& p, int64_t token, bool second) {
  const RopeOperand& operand = second ? p.k : p.q;
  prefetch(static_cast<const T*>(operand.x.data) + token * operand.token_stride,
           operand.heads * p.head_size * sizeof(T));
  const Table* table = static_cast<const Table*>(second ? p.sin.data : p.cos.data);
  prefetch(table + unsigned(token) % unsigned(p.table_rows) * int64_t(p.rotated), p.rotated * sizeof(Table));
}

// A block takes a token, and a group of threads two heads at a time. Of each head a thread holds two packs, which
// are partners in a half-split rotation. Its cosines and sines serve all its heads. The launch bounds give each variant
// the fewest registers that it needs not to spill.
template <class T, class Table, int N, RopeNorm kNorm, bool kInterleaved>
__global__ void __launch_bounds__(kNorm != RopeNorm::kNone || kInterleaved ? kMaxRopeBlock : 512,
                                  sizeof(Table) * N > 16 ? 1 : 2)
    rope_kernel(const __grid_constant__ RopeParams p, int group_size, int lead) {
  constexpr bool kNormed = kNorm != RopeNorm::kNone, kTogether = kNorm == RopeNorm::kAllHeads;
  await_earlier_kernels();
  const int64_t token = blockIdx.x;
  const Group<> group{group_size};
  const int heads = p.q.heads + p.k.heads;
  const bool rotates = 2 * N * group.rank() < p.rotated;
  // Neighbouring threads take neighbouring packs, of the two halves of the rotated features and then of the rest.
  const int rest = (p.head_size - p.rotated + 2 * N - 1) / (2 * N) * N;
  const bool takes_a_pair = kInterleaved && N == 1 && rotates;
  const int first_column = takes_a_pair ? 2 * group.rank() : N * group.rank() + (rotates ? 0 : p.rotated / 2);
  const int columns[2] = {first_column < p.rotated + rest ? first_column : p.head_size,
                          first_column + (takes_a_pair ? 1
                                          : rotates    ? p.rotated / 2
                                                       : rest)};
  const DType out_dtype = std::is_same_v<T, Table> && sizeof(T) == 2 ? kDTypeOf<T> : p.q.out.dtype;

  const int64_t table_row = unsigned(token) % unsigned(p.table_rows) * int64_t(p.rotated);
  Pack<Table, N> cos[2], sin[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    cos[side] = load_if<N>(rotates, static_cast<const Table*>(p.cos.data) + table_row + columns[side]);
    sin[side] = load_if<N>(rotates, static_cast<const Table*>(p.sin.data) + table_row + columns[side]);
  }

#pragma unroll 1
  for (int first = 0; first < heads; first += kHeadsInFlight * group.tiles_per_block()) {
    const auto head_of = [&](int slot) { return first + slot * group.tiles_per_block() + group.tile(); };
    const auto is_key = [&](int slot) { return head_of(slot) >= p.q.heads; };
    // Calls visit(side, whether that pack exists, operand, offset within the token).
    const auto for_packs_of = [&](int slot, auto visit) {
      const int start = (head_of(slot) - (is_key(slot) ? p.q.heads : 0)) * p.head_size;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        visit(side, head_of(slot) < heads && columns[side] < p.head_size, is_key(slot) ? p.k : p.q,
              start + columns[side]);
      }
    };
    Pack<T, N> packs[kHeadsInFlight][2];
#pragma unroll
    for (int slot = 0; slot < kHeadsInFlight; ++slot) {
      for_packs_of(slot, [&](int side, bool exists, const RopeOperand& operand, int offset) {
        packs[slot][side] =
            load_if<N>(exists, static_cast<const T*>(operand.x.data) + token * operand.token_stride + offset);
      });
    }

    // A block at its barrier has no loads in flight, so it first starts a later token on its way to L2.
    if (kTogether && threadIdx.x < 2 && token + lead < p.tokens) prefetch_token<T, Table>(p, token + lead, threadIdx.x);

    Floats<kHeadsInFlight> mean_squares = {};
    if constexpr (kNormed) {
#pragma unroll
      for (int slot = 0; slot < kHeadsInFlight; ++slot) {
        for (auto& pack : packs[slot]) add_elements(mean_squares[slot], widen(pack) * widen(pack)), keep_narrow(pack);
      }
      if constexpr (!kTogether) {
        mean_squares = group.reduce_in_warp(mean_squares, Sum{}) * p.q.per_column;
      } else {
        Floats<2> totals = {};
#pragma unroll
        for (int slot = 0; slot < kHeadsInFlight; ++slot)
          totals = totals + (is_key(slot) ? Floats<2>{0.f, mean_squares[slot]} : Floats<2>{mean_squares[slot], 0.f});
        totals = block_sum(totals) * Floats<2>{p.q.per_column, p.k.per_column};
#pragma unroll
        for (int slot = 0; slot < kHeadsInFlight; ++slot) mean_squares[slot] = is_key(slot) ? totals[1] : totals[0];
      }
    }

#pragma unroll
    for (int slot = 0; slot < kHeadsInFlight; ++slot) {
      Floats<N> x[2] = {widen(packs[slot][0]), widen(packs[slot][1])};
      if constexpr (kNormed) {
        const float inverse_rms = rsqrtf(mean_squares[slot] + p.eps);
        for_packs_of(slot, [&](int side, bool exists, const RopeOperand& operand, int offset) {
          x[side] = round_to(p.rounds_before_weight ? kDTypeOf<T> : DType::kFloat32, x[side] * inverse_rms);
          const int column = kTogether ? offset : columns[side];
          const T* weight = static_cast<const T*>(operand.weight.data);
          x[side] = x[side] * (widen(load_if<N>(exists && weight, weight + column)) + p.weight_offset);
        });
      }
      if (rotates) {
        for (int side = 0; side < 2; ++side) keep_narrow(cos[side]), keep_narrow(sin[side]);
        Floats<N> cosines[2] = {widen(cos[0]), widen(cos[1])}, sines[2] = {widen(sin[0]), widen(sin[1])};
        if constexpr (kInterleaved)
          exchange(x[0], x[1]), exchange(cosines[0], cosines[1]), exchange(sines[0], sines[1]);
        if (!kNormed && p.transposed) {
          rotate<N>(x[0], x[1], cosines, {sines[1] * -1.f, sines[0] * -1.f});
        } else {
          rotate<N>(x[0], x[1], cosines, sines);
        }
        if constexpr (kInterleaved) exchange(x[0], x[1]);
      }
      for_packs_of(slot, [&](int side, bool exists, const RopeOperand& operand, int offset) {
        if (exists)
          store_floats({operand.out.data, out_dtype}, token * (operand.heads * p.head_size) + offset, x[side]);
      });
    }
    if (kTogether) break;  // the block holds every head, and the compiler is spared a loop
  }
}

template <class T, class Table, int N>
cudaError_t launch(const RopeParams& p, cudaStream_t stream) {
  const int group_size = power_of_two_for(ceil_div(p.head_size, 2 * N), 256);
  const int whole_token = ceil_div(ceil_div(p.q.heads + p.k.heads, kHeadsInFlight) * group_size, kWarpSize) * kWarpSize;
  const bool normed = p.norm != RopeNorm::kNone, together = p.norm == RopeNorm::kAllHeads;
  if (normed && (N == 1 || (together ? whole_token > kMaxRopeBlock : group_size > kWarpSize)))
    return cudaErrorInvalidValue;
  // Few tokens want many threads each. Many want small blocks, whose threads load the tables once for several rounds.
  const int wanted = together ? kMaxRopeBlock : p.tokens < 512 ? 256 : normed ? 32 : 64;
  const int block = std::max(std::min(whole_token, wanted), group_size);
  // Measured: past some 5 MB ahead, L2 loses the token again.
  const int lead = together ? 2 * multiprocessor_count() : 0;
  return dispatch_value<false, true>(p.interleaved, [&](auto interleaved) {
    constexpr bool kInterleaved = decltype(interleaved)::value;
    using R = RopeNorm;
    return dispatch_value<R::kNone, R::kEachHead, R::kAllHeads>(p.norm, [&](auto norm) {
      constexpr RopeNorm kNorm = N > 1 ? decltype(norm)::value : R::kNone;
      return launch_early(rope_kernel<T, Table, N, kNorm, kInterleaved>, grid_of(p.tokens), block, stream, p,
                          group_size, lead);
    });
  });
}

}  // namespace

cudaError_t rope(const RopeParams& p, cudaStream_t stream) {
  const auto aligned = [&](const RopeOperand& operand) {
    return is_vectorizable(operand.x, operand.token_stride, p.head_size, p.rotated / 2) &&
           is_vectorizable(operand.weight);
  };
  const bool vectorizable = aligned(p.q) && aligned(p.k) && is_vectorizable(p.cos) && is_vectorizable(p.sin);
  return dispatch_float(p.q.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    if (p.cos.dtype == DType::kFloat32)
      return vectorizable ? launch<T, float, kPackSize<T>>(p, stream) : launch<T, float, 1>(p, stream);
    return vectorizable ? launch<T, T, kPackSize<T>>(p, stream) : launch<T, T, 1>(p, stream);
  });
}

}  // namespace fastpatch
