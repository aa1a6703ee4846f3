// Each slice of a row gives its best, and then one block for each prompt finds the best of those.
#include "common/group.cuh"
#include "common/ordered.cuh"
#include "kernels/sampling/top_candidates.h"

namespace fastpatch {
namespace {

constexpr int kBlock = 256, kOwnTokens = kCandidateSlice / kBlock;

// Calls emit(rank, key) in one thread for the block's `count` largest keys, which must differ unless they are zero.
// `largest_below(bound)` gives this thread's largest key under a bound, or zero.
template <class Search, class Emit>
__device__ void take_largest(int count, Search largest_below, Emit emit) {
  __shared__ uint64_t scratch[2][scratch_size(kBlock, 1)];  // taken in turns, which saves a barrier
  uint64_t own = largest_below(UINT64_MAX);
  for (int rank = 0; rank < count; ++rank) {
    const uint64_t best = Group<>{kBlock}.all_reduce(own, Max{}, scratch[rank % 2]);
    if (threadIdx.x == 0) emit(rank, best);
    if (own == best) own = largest_below(best);
  }
}

__global__ void __launch_bounds__(kBlock) shortlist_candidates_kernel(CandidateParams p) {
  const int64_t row = blockIdx.x / p.slices;
  const int first = blockIdx.x % p.slices * kCandidateSlice + threadIdx.x, offset = row % p.beams * p.tokens;
  await_earlier_kernels();
  const float beam_score = p.beam_scores[row];
  const float* source = p.scores + row * p.tokens;
  float scores[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) scores[i] = source[min(first + i * kBlock, p.tokens - 1)];
  uint64_t keys[kOwnTokens];
#pragma unroll
  for (int i = 0; i < kOwnTokens; ++i) {
    const int token = first + i * kBlock;
    keys[i] = token < p.tokens ? ranking_key(scores[i] + beam_score, offset + token) : 0;
  }
  const auto largest_below = [&](uint64_t bound) {
    uint64_t best = 0;
#pragma unroll
    for (uint64_t key : keys) best = key < bound && key > best ? key : best;
    return best;
  };
  uint64_t* shortlist = p.shortlists + int64_t(blockIdx.x) * p.count;
  take_largest(p.count, largest_below, [&](int rank, uint64_t key) { shortlist[rank] = key; });
}

__global__ void __launch_bounds__(kBlock) top_candidates_kernel(CandidateParams p) {
  const int64_t prompt = blockIdx.x;
  const int size = p.beams * p.slices * p.count;
  const uint64_t* keys = p.shortlists + prompt * size;
  await_earlier_kernels();
  const auto largest_below = [&](uint64_t bound) {
    uint64_t best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += kBlock) {
      const uint64_t key = keys[i];
      best = key < bound && key > best ? key : best;
    }
    return best;
  };
  take_largest(p.count, largest_below, [&](int rank, uint64_t key) {
    p.values[prompt * p.count + rank] = ranked_value(key);
    p.indices[prompt * p.count + rank] = ranked_index(key);
  });
}

}  // namespace

cudaError_t top_candidates(const CandidateParams& p, cudaStream_t stream) {
  if (p.slices != ceil_div(p.tokens, kCandidateSlice)) return cudaErrorInvalidValue;
  const unsigned blocks = grid_of(int64_t(p.prompts) * p.beams * p.slices);
  const cudaError_t status = launch_early(shortlist_candidates_kernel, blocks, kBlock, stream, p);
  return status == cudaSuccess ? launch_early(top_candidates_kernel, p.prompts, kBlock, stream, p) : status;
}

}  // namespace fastpatch
