#include "common/launch.cuh"
#include "common/pack.cuh"
#include "kernels/attention/take_tokens.h"

namespace fastpatch {
namespace {

constexpr int kTakeThreads = 256, kPacksAtOnce = 4;

// A thread copies a few packs of 16 bytes, and has all their loads in flight together.
template <class T>
__global__ void __launch_bounds__(kTakeThreads) take_tokens_kernel(TakeTokensParams p, unsigned count) {
  constexpr int kPack = kPackSize<T>;
  const unsigned first = blockIdx.x * kTakeThreads * kPacksAtOnce + threadIdx.x, packs = p.size / kPack;
  Floats<kPack> fill;
#pragma unroll
  for (int i = 0; i < kPack; ++i) fill[i] = p.fill;
  await_earlier_kernels();

  Pack<T, kPack> taken[kPacksAtOnce];
#pragma unroll
  for (int i = 0; i < kPacksAtOnce; ++i) {
    const unsigned pack = min(first + i * kTakeThreads, count - 1), row = pack / packs, slab = row / p.tokens;
    const int token = p.index[slab / p.heads * p.tokens + row % p.tokens];
    const T* head = static_cast<const T*>(p.source.data) + slab % p.heads * p.source.head_stride;
    taken[i] = narrow<T>(fill);
    if (token >= 0) taken[i] = load<kPack>(head + token * p.source.token_stride + pack % packs * kPack);
  }
#pragma unroll
  for (int i = 0; i < kPacksAtOnce; ++i) {
    const unsigned pack = first + i * kTakeThreads;
    if (pack < count) store(static_cast<T*>(p.out) + int64_t(pack) * kPack, taken[i]);
  }
}

}  // namespace

cudaError_t take_tokens(const TakeTokensParams& p, cudaStream_t stream) {
  return dispatch_float(p.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    const int64_t count = int64_t(p.batch) * p.heads * p.tokens * (p.size / kPackSize<T>);
    return launch_early(take_tokens_kernel<T>, grid_of(ceil_div(count, kTakeThreads * kPacksAtOnce)), kTakeThreads,
                        stream, p, unsigned(count));
  });
}

}  // namespace fastpatch
