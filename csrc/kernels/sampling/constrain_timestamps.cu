// One block serves a row. What the text allows is a range of timestamps, and a range of the other tokens.
#include "common/group.cuh"
#include "kernels/sampling/constrain_timestamps.h"

namespace fastpatch {
namespace {

constexpr int kBlock = kMaxBlockSize, kInFlight = 8;

template <class T>
__global__ void __launch_bounds__(kBlock) constrain_timestamps_kernel(TimestampParams p) {
  __shared__ int ints[scratch_size(kBlock, 1)];
  __shared__ float floats[3][scratch_size(kBlock, 1)];
  const Group<> block{kBlock};
  const T* scores = static_cast<const T*>(p.scores.data) + blockIdx.x * p.scores_stride;
  const int64_t* text = p.text + blockIdx.x * p.text_stride;
  float* out = p.out + int64_t(blockIdx.x) * p.tokens;
  await_earlier_kernels();

  int latest = -1;
  for (int place = p.start + threadIdx.x; place < p.length; place += kBlock) {
    if (text[place] >= p.first_timestamp) latest = place;
  }
  latest = block.all_reduce(latest, Max{}, ints);
  const bool is_last = latest >= 0 && latest == p.length - 1;
  const bool opened = is_last && (latest == p.start || text[latest - 1] >= p.first_timestamp);
  const bool closed = is_last && !opened, is_first = p.length == p.start;
  const int lowest_other = is_first ? p.first_timestamp : closed ? p.end_token : 0;
  const int lowest_time = opened ? p.tokens : latest < 0 ? 0 : int(text[latest]) + !closed;
  const int highest = is_first ? p.last_opening : p.tokens;

  float best_other = -INFINITY, best_time = -INFINITY;
  for (int first = threadIdx.x; first < p.tokens; first += kInFlight * kBlock) {
    float own[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      own[i] = first + i * kBlock < p.tokens ? float(scores[first + i * kBlock]) : 0.f;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = first + i * kBlock;
      if (token >= p.tokens) continue;
      const bool is_time = token >= p.first_timestamp;
      const bool is_allowed =
          token >= (is_time ? lowest_time : lowest_other) && token <= highest && token != p.first_timestamp - 1;
      const float score = out[token] = is_allowed ? own[i] : -INFINITY;
      best_time = is_time ? Max{}(best_time, score) : best_time;
      best_other = is_time ? best_other : Max{}(best_other, score);
    }
  }
  if (!p.weighs) return;

  best_other = block.all_reduce(best_other, Max{}, floats[0]);
  best_time = block.all_reduce(best_time, Max{}, floats[1]);
  float mass = 0.f;
  for (int token = p.first_timestamp + threadIdx.x; token < p.tokens; token += kBlock) {
    mass += expf(out[token] - best_time);
  }
  if (logf(block.all_reduce(mass, Sum{}, floats[2])) > best_other - best_time) {
    for (int token = threadIdx.x; token < p.first_timestamp; token += kBlock) out[token] = -INFINITY;
  }
}

}  // namespace

cudaError_t constrain_timestamps(const TimestampParams& p, cudaStream_t stream) {
  return dispatch_float(p.scores.dtype, [&](auto tag) {
    return launch_early(constrain_timestamps_kernel<typename decltype(tag)::type>, p.rows, kBlock, stream, p);
  });
}

}  // namespace fastpatch
