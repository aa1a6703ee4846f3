// One block serves a prompt. Candidates are few, so each finds its rank by counting the better ones.
#include "common/launch.cuh"
#include "common/ordered.cuh"
#include "kernels/sampling/advance_beams.h"

namespace fastpatch {
namespace {

constexpr int kBlock = kMaxBlockSize;
constexpr float kUnreachable = -1e9f;
enum Field { kScore, kBeam, kToken, kStops, kKept, kFields };

__global__ void __launch_bounds__(kBlock) advance_beams_kernel(BeamParams p) {
  const int64_t first_candidate = int64_t(blockIdx.x) * p.count, first_row = int64_t(blockIdx.x) * p.beams;
  const auto summary = [&](Field field, int place) -> float& {
    return p.summary[first_candidate * kFields + field * p.count + place];
  };
  await_earlier_kernels();

  for (int place = threadIdx.x; place < p.count; place += kBlock) {
    const int index = int(p.indices[first_candidate + place]), token = index % p.tokens;
    bool stops = p.stops && p.stops[first_candidate + place];
    for (int i = 0; i < p.end_count; ++i) stops |= p.ends[i] == token;
    summary(kScore, place) = p.scores[first_candidate + place];
    summary(kBeam, place) = index / p.tokens, summary(kToken, place) = token;
    summary(kStops, place) = stops, summary(kKept, place) = 0.f;
  }
  __syncthreads();

  const auto score_of = [&](int place) { return summary(kScore, place) + summary(kStops, place) * kUnreachable; };
  for (int place = threadIdx.x; place < p.count; place += kBlock) {
    const uint64_t key = ranking_key(score_of(place), place);
    int rank = 0;
    for (int other = 0; other < p.count; ++other) rank += ranking_key(score_of(other), other) > key;
    if (rank >= p.beams) continue;
    const int64_t row = first_row + rank;
    summary(kKept, rank) = place;
    p.beam_scores[row] = score_of(place);
    p.parents[row] = first_row + int(summary(kBeam, place));
    p.next_text[row * (p.length + 1) + p.length] = int(summary(kToken, place));
  }
  __syncthreads();

  for (int cell = threadIdx.x; cell < p.beams * p.length; cell += kBlock) {
    const int64_t row = first_row + cell / p.length;
    const int position = cell % p.length;
    p.next_text[row * (p.length + 1) + position] = p.text[p.parents[row] * p.text_stride + position];
  }
}

}  // namespace

cudaError_t advance_beams(const BeamParams& p, cudaStream_t stream) {
  return launch_early(advance_beams_kernel, p.prompts, kBlock, stream, p);
}

}  // namespace fastpatch
