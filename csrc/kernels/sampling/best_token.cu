// A draw takes the largest probability over its noise. In logarithms that needs no sum over the row, so each slice of a
// row finds its own winner, and then a warp finds the best of those.
#include "common/group.cuh"
#include "common/ordered.cuh"
#include "kernels/sampling/best_token.h"

namespace fastpatch {
namespace {

constexpr int kBlock = 256, kOwnPacks = kBestTokenSlice / kBlock / 8;

template <class T>
__global__ void __launch_bounds__(kBlock) best_of_slice_kernel(BestTokenParams p) {
  __shared__ uint64_t scratch[scratch_size(kBlock, 1)];
  const int64_t row = blockIdx.x / p.slices;
  const int own = blockIdx.x % p.slices * kBestTokenSlice + 8 * threadIdx.x;
  await_earlier_kernels();

  Floats<8> scores[kOwnPacks], noise[kOwnPacks];
#pragma unroll
  for (int pack = 0; pack < kOwnPacks; ++pack) {
    const int first = own + pack * 8 * kBlock;
    scores[pack] =
        widen(load_within<8>(static_cast<const T*>(p.logits.data) + row * p.stride, first, p.tokens, -INFINITY));
    if (p.noise) noise[pack] = load_within<8>(p.noise + row * p.tokens, first, p.tokens, 1.f);
  }
  uint32_t best = 0;
  int winner = 0;
#pragma unroll
  for (int i = 0; i < 8 * kOwnPacks; ++i) {
    float score = scores[i / 8][i % 8];
    if (p.noise) score = score * p.inverse_temperature - logf(noise[i / 8][i % 8]);
    if (const uint32_t bits = ordered_bits(score); bits > best) best = bits, winner = own + i / 8 * 8 * kBlock + i % 8;
  }
  const uint64_t key = Group<>{kBlock}.all_reduce(ranking_key(ordered_value(best), winner), Max{}, scratch);
  if (threadIdx.x == 0) p.winners[blockIdx.x] = key;
}

__global__ void __launch_bounds__(kWarpSize) best_of_row_kernel(BestTokenParams p) {
  await_earlier_kernels();
  uint64_t best = 0;
  for (int slice = threadIdx.x; slice < p.slices; slice += kWarpSize) {
    best = Max{}(best, p.winners[int64_t(blockIdx.x) * p.slices + slice]);
  }
  best = Group<>{kWarpSize}.reduce_in_warp(best, Max{});
  if (threadIdx.x == 0) p.out[blockIdx.x] = p.noise && !isfinite(ranked_value(best)) ? -1 : ranked_index(best);
}

}  // namespace

cudaError_t best_token(const BestTokenParams& p, cudaStream_t stream) {
  if (p.slices != ceil_div(p.tokens, kBestTokenSlice)) return cudaErrorInvalidValue;
  const cudaError_t status = dispatch_float(p.logits.dtype, [&](auto tag) {
    const unsigned blocks = grid_of(int64_t(p.rows) * p.slices);
    return launch_early(best_of_slice_kernel<typename decltype(tag)::type>, blocks, kBlock, stream, p);
  });
  return status == cudaSuccess ? launch_early(best_of_row_kernel, p.rows, kWarpSize, stream, p) : status;
}

}  // namespace fastpatch
