// A thread block makes one list. Its shares lie in shared memory, and each thread takes a run of them.
#include <cfloat>

#include "common/group.cuh"
#include "kernels/sparse/select_blocks.h"

namespace fastpatch {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kPrefillBlock = kDigits, kDecodeBlock = kMaxBlockSize;
constexpr float kPadding = -1.f;

// Every thread of the block must call it, as its teams share the block's barrier.
__device__ float log_sum_exp(const Group<>& team, const float* scores, int count) {
  constexpr int kInFlight = 12;
  __shared__ float scratch[2][scratch_size(kDecodeBlock, 1)];
  float largest = -FLT_MAX, sum = 0.f;
  for (int first = team.rank(); first < count; first += kInFlight * team.size) {
    const float earlier = largest;
    float own[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      own[i] = first + i * team.size < count ? scores[first + i * team.size] : -INFINITY;
#pragma unroll
    for (float score : own) largest = fmaxf(largest, score);
    sum *= __expf(earlier - largest);
#pragma unroll
    for (float score : own) sum += __expf(score - largest);
  }
  const float top = team.all_reduce(largest, Max{}, scratch[0]);
  return top + __logf(team.all_reduce(sum * __expf(largest - top), Sum{}, scratch[1]));
}

// Each block's largest share in the softmaxes of the heads that share a list. The heads take a few warps each, in
// rounds.
__device__ void share_out_scores(const SelectionParams& p, int blocks, float* shares) {
  constexpr int kAtOnce = 8;
  __shared__ float log_sums[kAtOnce];
  const int sharers = p.heads / p.kv_heads;
  for (int first = 0; first < sharers; first += kAtOnce) {
    const int heads = min(sharers - first, kAtOnce);
    const Group<> team{kDecodeBlock >> (32 - __clz(heads - 1))};
    const float* scores = p.scores + (int64_t(blockIdx.x) * sharers + first) * p.lists.room();
    const float log_sum = log_sum_exp(team, scores + team.tile() * p.lists.room(), team.tile() < heads ? blocks : 0);
    if (team.rank() == 0) log_sums[team.tile()] = log_sum;
    __syncthreads();
    for (int block = threadIdx.x; block < blocks; block += kDecodeBlock) {
      float share = first ? shares[block] : 0.f;
#pragma unroll 4
      for (int head = 0; head < heads; ++head)
        share = Max{}(share, __expf(scores[head * p.lists.room() + block] - log_sums[head]));
      shares[block] = scores[block] == -INFINITY ? kPadding : share;
    }
    __syncthreads();
  }
}

// The bits of the `rank`th largest candidate, and how many of those that equal it make the cut.
struct Cut {
  uint32_t bits;
  int ties;
};

// A radix select. `for_candidates(visit)` calls visit(bits) for this thread's.
template <class Candidates>
__device__ Cut find_cut(const Group<>& team, int rank, Candidates for_candidates) {
  __shared__ int counts[kDigits], scratch[scratch_size(kMaxBlockSize, 1)];
  __shared__ Cut found;
  Cut cut = {0, rank};
  for (int shift = 32 - kDigitBits; shift >= 0; shift -= kDigitBits) {
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
    for_candidates([&](uint32_t bits) {
      if ((bits ^ cut.bits) >> shift >> kDigitBits == 0) atomicAdd(&counts[bits >> shift & (kDigits - 1)], 1);
    });
    __syncthreads();
    const int count = threadIdx.x < kDigits ? counts[threadIdx.x] : 0;
    int total;
    const int above = team.inclusive_sum(count, true, total, scratch) - count;
    if (above < cut.ties && cut.ties <= above + count) found = {cut.bits | threadIdx.x << shift, cut.ties - above};
    __syncthreads();
    cut = found;
  }
  return cut;
}

template <bool kDecodes>
__global__ void __launch_bounds__(kDecodes ? kDecodeBlock : kPrefillBlock)
    select_blocks_kernel(const __grid_constant__ SelectionParams p) {
  constexpr int kThreads = kDecodes ? kDecodeBlock : kPrefillBlock;
  extern __shared__ float shares[];
  __shared__ int scratch[5][scratch_size(kThreads, 1)];
  const Group<> team{kThreads};
  int* list = p.lists[blockIdx.x];
  await_earlier_kernels();

  const int start = kDecodes ? int(*p.position) : p.keys - p.queries + blockIdx.x % p.tiles() * kListQueries;
  const int end = kDecodes ? start + 1 : start + kListQueries;
  const int blocks = ((kDecodes ? end : p.causal ? min(end, p.keys) : p.keys) - 1) / kListKeys + 1;
  const bool dense = kDecodes ? end < p.fewest_keys : p.causal ? end > p.keys - kDenseQueries : start == 0;
  const auto write_header = [&](int kept, int visible) {
    if (threadIdx.x >= BlockLists::kHeader) return;
    const int number = list[threadIdx.x] = threadIdx.x ? visible : kept;
    if (p.tally && !(kDecodes && dense))
      atomicAdd(reinterpret_cast<unsigned long long*>(p.tally) + threadIdx.x, 1ull * number);
  };
  if constexpr (kDecodes) {
    if (p.dense_until && start < p.dense_until[blockIdx.x]) {
      for (int block = threadIdx.x; block < blocks; block += kThreads) list[BlockLists::kHeader + block] = block;
      return write_header(blocks, blocks);
    }
    share_out_scores(p, blocks, shares);
  } else {
    for (int block = threadIdx.x; block < blocks; block += kThreads)
      shares[block] = __int_as_float(list[BlockLists::kHeader + block]);
    __syncthreads();
  }

  const int run = (blocks + kThreads - 1) / kThreads;
  const auto for_own = [&](auto visit) {
    for (int block = threadIdx.x * run; block < min(int(threadIdx.x + 1) * run, blocks); ++block) {
      if (shares[block] != kPadding) visit(block);
    }
  };
  const auto count_own = [&](auto holds) {
    int count = 0;
    for_own([&](int block) { count += holds(block); });
    return count;
  };
  int visible;
  const int own_visible = count_own([](int) { return true; });
  const bool has_first = team.inclusive_sum(own_visible, false, visible, scratch[0]) == own_visible;
  int first_real = -1;
  for_own([&](int block) { first_real = has_first && first_real < 0 ? block : first_real; });

  const float least = p.threshold / visible;
  const auto is_forced = [&](int block) {
    return dense || block == first_real || (block >= start / kListKeys - 1 && block <= end / kListKeys);
  };
  const auto is_wanted = [&](int block) { return !is_forced(block) && !(shares[block] < least); };  // NaN is kept
  const auto bits_of = [&](int block) { return uint32_t(__float_as_int(shares[block])) & INT32_MAX; };

  Cut cut = {0, INT32_MAX};
  int ties_before = 0;
  if (p.max_density < 1.f) {
    const int budget = int(p.max_density * visible) - team.all_reduce(count_own(is_forced), Sum{}, scratch[1]);
    if (budget <= 0) {
      cut = {UINT32_MAX, 0};
    } else if (budget < team.all_reduce(count_own(is_wanted), Sum{}, scratch[2])) {
      cut = find_cut(team, budget, [&](auto visit) {
        for_own([&](int block) {
          if (is_wanted(block)) visit(bits_of(block));
        });
      });
      int total;
      const int ties = count_own([&](int block) { return is_wanted(block) && bits_of(block) == cut.bits; });
      ties_before = team.inclusive_sum(ties, false, total, scratch[3]) - ties;
    }
  }
  const auto for_own_kept = [&](auto visit) {
    int ties = ties_before;
    for_own([&](int block) {
      const uint32_t bits = bits_of(block);
      if (is_forced(block) || (is_wanted(block) && (bits > cut.bits || (bits == cut.bits && ties++ < cut.ties))))
        visit(block);
    });
  };

  int own_kept = 0, kept;
  for_own_kept([&](int) { ++own_kept; });
  int* entry = list + BlockLists::kHeader + team.inclusive_sum(own_kept, false, kept, scratch[4]) - own_kept;
  for_own_kept([&](int block) { *entry++ = block; });
  write_header(kept, visible);
  if (kDecodes && threadIdx.x == 0 && p.dense_until && !dense && (visible - kept) * 2 * kKeyGroup < visible) {
    p.dense_until[blockIdx.x] = start + kDenseSteps;
  }
}

}  // namespace

cudaError_t select_blocks(const SelectionParams& p, cudaStream_t stream) {
  const bool decodes = p.position;
  const int64_t lists = int64_t(p.batch) * (decodes ? p.kv_heads : int64_t(p.heads) * p.tiles());
  return launch_early_with_shared(decodes ? select_blocks_kernel<true> : select_blocks_kernel<false>, grid_of(lists),
                                  decodes ? kDecodeBlock : kPrefillBlock, p.lists.room() * sizeof(float), stream, p);
}

}  // namespace fastpatch
