// The kth largest of the columns' maxima is a floor under the top k logits. Few tokens reach it, so one warp can filter
// them. If many do, the whole block runs the same code over the whole row.
#include "common/group.cuh"
#include "common/ordered.cuh"
#include "kernels/sampling/sample_fp32.h"

namespace fastpatch {
namespace {

constexpr int kMaximaBlock = 256, kBlocksPerRow = kColumns / kWarpSize;
constexpr int kListSize = 512;
// Masses are integers, so that their sum does not depend on the order in which threads have listed the tokens.
constexpr float kMassOfLargest = float(int64_t(1) << 40);

__device__ uint32_t level_of(const SampleFp32Params& p, int64_t row, int token) {
  return ordered_bits(__fmul_rn(p.logits[row * p.stride + token], p.inverse_temperature));
}

__global__ void __launch_bounds__(kMaximaBlock) column_maxima_kernel(SampleFp32Params p) {
  __shared__ uint32_t scratch[scratch_size(kMaximaBlock, kWarpSize)];
  const Group<> team{kMaximaBlock / kWarpSize, kWarpSize};
  const int64_t row = blockIdx.x / kBlocksPerRow;
  const int column = blockIdx.x % kBlocksPerRow * kWarpSize + team.column();
  await_earlier_kernels();
  uint32_t top = 0;
#pragma unroll 8
  for (int token = team.rank() * kColumns + column; token < p.tokens; token += team.size * kColumns) {
    top = max(top, level_of(p, row, token));
  }
  top = team.all_reduce(top, Max{}, scratch);
  if (team.rank() == 0) p.maxima[row * kColumns + column] = top;
}

__global__ void __launch_bounds__(kColumns) sample_fp32_kernel(SampleFp32Params p) {
  __shared__ uint64_t list[kListSize], scratch[scratch_size(kColumns, 1)];
  __shared__ int columns[kColumns], column_count, listed;
  const int64_t row = blockIdx.x;
  if (threadIdx.x == 0) column_count = listed = 0;
  await_earlier_kernels();

  const uint32_t own_top = p.maxima[row * kColumns + threadIdx.x];
  const float largest = ordered_value(uint32_t(Group<>{kColumns}.all_reduce(uint64_t(own_top), Max{}, scratch)));
  if (!isfinite(largest)) {
    if (threadIdx.x == 0) p.out[row] = -1;
    return;
  }
  uint32_t floor = 0;
#pragma unroll 1
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    if (__syncthreads_count(own_top >= (floor | bit)) >= p.top_k) floor |= bit;
  }
  floor = max(floor, ordered_bits(-INFINITY) + 1);

  // Keys are in the order of a stable sort.
  const int token_bits = 32 - __clz(p.tokens);
  const auto key_of = [&](uint32_t level, int token) { return uint64_t(level) << token_bits | token; };
  const auto weight_of = [&](uint64_t key) { return __expf(ordered_value(uint32_t(key >> token_bits)) - largest); };

  if (own_top >= floor) columns[atomicAdd(&column_count, 1)] = threadIdx.x;
  __syncthreads();
  const int height = ceil_div(p.tokens, kColumns), cells = column_count <= kListSize ? column_count * height : 0;
#pragma unroll 4
  for (int cell = threadIdx.x; cell < cells; cell += kColumns) {
    const int token = cell % height * kColumns + columns[cell / height];
    const uint32_t level = token < p.tokens ? level_of(p, row, token) : 0;
    if (level < floor) continue;
    if (const int slot = atomicAdd(&listed, 1); slot < kListSize) list[slot] = key_of(level, token);
  }
  __syncthreads();
  const bool is_listed = cells > 0 && listed <= kListSize;
  const Group<> team{is_listed ? kWarpSize : kColumns};
  if (threadIdx.x >= team.size) return;

  // Combines `term(key)` over the tokens that are still kept.
  uint64_t lowest_kept = key_of(floor, 0);
  const auto combine = [&](auto op, auto term) {
    uint64_t result = 0;
    const auto visit = [&](uint64_t key) { result = key >= lowest_kept ? op(result, uint64_t(term(key))) : result; };
    if (is_listed) {
#pragma unroll 1
      for (int slot = threadIdx.x; slot < listed; slot += kWarpSize) visit(list[slot]);
    } else {
#pragma unroll 4
      for (int token = threadIdx.x; token < p.tokens; token += kColumns) visit(key_of(level_of(p, row, token), token));
    }
    result = team.all_reduce(result, op, scratch);
    team.sync();
    return result;
  };
  // Drops as many of the lowest tokens as add up to at most `limit`. The keys' bits below `last_bit` do not count.
  const auto drop = [&](auto amount, uint64_t limit, int last_bit) {
    uint64_t cut = 0;
#pragma unroll 1
    for (int bit = token_bits + 31; bit >= last_bit; --bit) {
      const uint64_t trial = cut | uint64_t(1) << bit;
      if (combine(Sum{}, [&](uint64_t key) { return key < trial ? amount(key) : 0; }) <= limit) cut = trial;
    }
    lowest_kept = cut;
  };

  // Top-k keeps all that equal the kth. Top-p may part equals, and always keeps the last.
  if (p.top_k < p.tokens) {
    const auto one = [](uint64_t) { return uint64_t(1); };
    if (const uint64_t count = combine(Sum{}, one); count > p.top_k) drop(one, count - p.top_k, token_bits);
  }
  if (p.dropped_mass > 0.f) {
    const auto mass_of = [&](uint64_t key) { return uint64_t(weight_of(key) * kMassOfLargest); };
    const uint64_t total = combine(Sum{}, mass_of);
    drop(mass_of, min(uint64_t(double(total) * p.dropped_mass), total - 1), 0);
  }

  const uint64_t best = combine(Max{}, [&](uint64_t key) {
    const int token = int(key & ((1 << token_bits) - 1));
    const float weight = weight_of(key);
    return weight >= p.min_p ? ranking_key(weight / p.noise[row * p.tokens + token], token) : 0;
  });
  if (threadIdx.x == 0) p.out[row] = ranked_index(best);
}

}  // namespace

cudaError_t sample_fp32(const SampleFp32Params& p, cudaStream_t stream) {
  const cudaError_t status =
      launch_early(column_maxima_kernel, grid_of(int64_t(p.rows) * kBlocksPerRow), kMaximaBlock, stream, p);
  return status == cudaSuccess ? launch_early(sample_fp32_kernel, p.rows, kColumns, stream, p) : status;
}

}  // namespace fastpatch
