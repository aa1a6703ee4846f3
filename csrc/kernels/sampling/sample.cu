// Every filter keeps the logits above some level, which the count of each level is enough to find.
#include "common/group.cuh"
#include "kernels/sampling/sample.h"

namespace fastpatch {
namespace {

constexpr int kCountingBlock = 256;
constexpr int kPacks = 4;                                    // of logits that a thread has in flight
constexpr int kCountedTokens = kCountingBlock * kPacks * 8;  // by one block
constexpr int kOwnLevels = kLevels / kMaxBlockSize;

// Levels rise with the values. Both zeros share one, and NaN takes the highest.
template <class T>
__device__ int level_of(T value) {
  const int bits = bit_cast<uint16_t>(value);
  return isnan(float(value)) ? kLevels - 1 : bits <= 0x8000 ? bits | 0x8000 : bits ^ 0xffff;
}

template <class T>
__device__ float value_of(int level) {
  return float(bit_cast<T>(uint16_t(level & 0x8000 ? level ^ 0x8000 : level ^ 0xffff)));
}

// A thread owns a run of levels, and neighbouring threads read neighbouring words.
__device__ int slot_of(int level) { return level % kOwnLevels * kMaxBlockSize + level / kOwnLevels; }

template <class T>
__device__ Pack<T, 8> logits_at(const SampleParams& p, int64_t row, int first, float missing) {
  return load_within<8>(static_cast<const T*>(p.logits.data) + row * p.stride, first, p.tokens, missing);
}

// Counts the levels in a part of a row. Atomics are slow, so it leaves out tokens that no filter will ask about.
// `needed` is a power of two: the filters need at most so many of the largest, or else it is 0. Then so many groups of
// threads find their largest token, and a token below all of those is not among the needed ones.
template <class T>
__global__ void __launch_bounds__(kCountingBlock) count_levels_kernel(SampleParams p, int blocks_per_row, int needed) {
  __shared__ int scratch[2][scratch_size(kCountingBlock, 1)];
  const int64_t row = blockIdx.x / blocks_per_row;
  const int own = blockIdx.x % blocks_per_row * kCountedTokens + 8 * threadIdx.x;
  const auto token_of = [&](int i) { return own + i / 8 * 8 * kCountingBlock + i % 8; };
  await_earlier_kernels();

  int levels[8 * kPacks], highest = 0, least = 0;
#pragma unroll
  for (int i = 0; i < 8 * kPacks; i += 8) {
    const Pack<T, 8> pack = logits_at<T>(p, row, token_of(i), 0.f);
#pragma unroll
    for (int j = 0; j < 8; ++j) levels[i + j] = token_of(i + j) < p.tokens ? level_of(pack[j]) : -1;
  }
#pragma unroll
  for (const int level : levels) highest = max(highest, level);
  if (needed) {
    highest = Group<>{kCountingBlock / needed}.all_reduce(highest, Max{}, scratch[0]);
    least = Group<>{kCountingBlock}.all_reduce(highest, Min{}, scratch[1]);
  }
#pragma unroll
  for (const int level : levels) {
    if (level >= least) atomicAdd(p.counts + row * kLevels + slot_of(level), 1);
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxBlockSize) sample_kernel(SampleParams p) {
  constexpr int kScratch = scratch_size(kMaxBlockSize, 1);
  __shared__ int ints[5][kScratch], dropped_ties;
  __shared__ float floats[kScratch];
  __shared__ int64_t winners[kScratch];
  const Group<> block{kMaxBlockSize};
  const int* counts = p.counts + int64_t(blockIdx.x) * kLevels;
  const int first_level = threadIdx.x * kOwnLevels;
  await_earlier_kernels();

  // The counts do not fit in registers, so the few threads that have any read theirs again.
  int own_count = 0, top = 0, unused;
#pragma unroll 32
  for (int level = first_level; level < first_level + kOwnLevels; ++level) {
    const int count = counts[slot_of(level)];
    own_count += count, top = count ? level : top;
  }
  const auto for_own_levels = [&](bool wanted, auto visit) {
    if (!wanted) return;
#pragma unroll 8
    for (int i = 0; i < kOwnLevels; ++i) visit(first_level + i, counts[i * kMaxBlockSize + threadIdx.x]);
  };
  top = block.all_reduce(top, Max{}, ints[0]);
  const float largest = __fmul_rn(value_of<T>(top), p.inverse_temperature);
  if (!isfinite(largest)) {
    if (threadIdx.x == 0) p.out[blockIdx.x] = -1;
    return;
  }
  const auto weight_of = [&](float logit) { return __expf(__fmul_rn(logit, p.inverse_temperature) - largest); };

  // Top-k keeps all of the level that holds the kth token.
  int at_least = block.inclusive_sum(own_count, true, unused, ints[1]), lowest = 0;
  for_own_levels(at_least >= p.top_k && at_least - own_count < p.top_k, [&](int level, int count) {
    if (at_least >= p.top_k) lowest = level;
    at_least -= count;
  });
  lowest = block.all_reduce(lowest, Max{}, ints[2]);

  // Top-p drops tokens from the bottom, and within a level from the first, as a stable sort has them.
  int ties_to_drop = 0;
  if (p.dropped_mass > 0.f) {
    const auto mass_of = [&](int level, int count) {
      return count && level >= lowest ? count * weight_of(value_of<T>(level)) : 0.f;
    };
    float own_mass = 0.f, total;
    for_own_levels(own_count && first_level + kOwnLevels > lowest,
                   [&](int level, int count) { own_mass += mass_of(level, count); });
    const float through_own = block.inclusive_sum(own_mass, false, total, floats), limit = p.dropped_mass * total;
    float below = through_own - own_mass;
    int cut = kLevels, ties = 0;
    // Each thread offers its first level to pass the limit, so that rounding cannot leave the limit to nobody.
    const bool holds_top = top / kOwnLevels == threadIdx.x;
    for_own_levels(own_mass > 0.f && (through_own > limit || holds_top), [&](int level, int count) {
      const float mass = mass_of(level, count);
      if (cut == kLevels && mass > 0.f && (below + mass > limit || level == top)) {
        cut = level, ties = min(int(fmaxf(limit - below, 0.f) / mass * count), count - 1);
      }
      below += mass;
    });
    lowest = block.all_reduce(cut, Min{}, ints[3]);
    if (cut == lowest) dropped_ties = ties;
    __syncthreads();
    ties_to_drop = dropped_ties;
  }

  // The kept token with the largest probability over its noise, and the first among equals.
  const float* noise = p.noise + int64_t(blockIdx.x) * p.tokens;
  const float least = value_of<T>(lowest);
  int64_t best = 0;
  for (int start = 0; start < p.tokens; start += 8 * kPacks * kMaxBlockSize) {
    const int own = start + 8 * kPacks * threadIdx.x;
    Pack<T, 8> packs[kPacks];
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) packs[pack] = logits_at<T>(p, blockIdx.x, own + 8 * pack, NAN);
    int own_to_drop = 0;
    if (ties_to_drop > 0) {
      int ties = 0, all_ties;
#pragma unroll
      for (int i = 0; i < 8 * kPacks; ++i) ties += float(packs[i / 8][i % 8]) == least;
      own_to_drop = ties_to_drop - (block.inclusive_sum(ties, false, all_ties, ints[4]) - ties);
      ties_to_drop -= all_ties;
      __syncthreads();
    }
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int first = own + 8 * pack;
      const Floats<8> values = widen(packs[pack]);
      float highest = values[0], draws[8];
#pragma unroll
      for (int i = 1; i < 8; ++i) highest = fmaxf(highest, values[i]);
      if (!(highest >= least)) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) draws[i] = values[i] >= least ? noise[first + i] : 0.f;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (!(values[i] >= least) || (values[i] == least && own_to_drop-- > 0)) continue;
        const float weight = weight_of(values[i]);
        if (weight >= p.min_p)
          best = max(best, int64_t(__float_as_int(weight / draws[i])) << 32 | (INT32_MAX - first - i));
      }
    }
  }
  best = block.all_reduce(best, Max{}, winners);
  if (threadIdx.x == 0) p.out[blockIdx.x] = INT32_MAX - int(best);
}

}  // namespace

cudaError_t sample(const SampleParams& p, cudaStream_t stream) {
  return dispatch_half(p.logits.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const int blocks_per_row = ceil_div(p.tokens, kCountedTokens);
    const int needed = p.top_k <= kCountingBlock ? power_of_two_for(p.top_k, kCountingBlock) : 0;
    const cudaError_t status = launch_early(count_levels_kernel<T>, grid_of(int64_t(p.rows) * blocks_per_row),
                                            kCountingBlock, stream, p, blocks_per_row, needed);
    return status == cudaSuccess ? launch_early(sample_kernel<T>, p.rows, kMaxBlockSize, stream, p) : status;
  });
}

}  // namespace fastpatch
