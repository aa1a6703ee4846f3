// A short row is bound by the instructions, and the trips to L2, that follow the wait for earlier kernels. So a warp
// has its first keys and values in registers, and its addresses worked out, before that wait.
#include "common/cluster.cuh"
#include "kernels/attention/decode_attention.h"
#include "kernels/attention/decode_warp.cuh"

namespace fastpatch {
namespace {

constexpr int kMostSplits = 32, kLargestCluster = 8, kMergeBlock = 64;
constexpr int kKeysPerPagedSplit = 4096;

// Four features of one head's result over some of its keys, relative to exp(maximum).
struct Share {
  Floats<4> sums;
  float maximum, total;
};

// Of `count` shares, with the loads of `kAtOnce` in flight.
template <int kAtOnce, class Loader>
__device__ Share merged(int count, Loader share_at) {
  Share all = {{}, -INFINITY, 0.f};
  __builtin_assume(count > 0);
#pragma unroll 1
  for (int first = 0; first < count; first += kAtOnce) {
    Share shares[kAtOnce];
    const float earlier = all.maximum;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) shares[i] = share_at(min(first + i, count - 1));
#pragma unroll
    for (const Share& share : shares) all.maximum = fmaxf(all.maximum, share.maximum);
    const float shift = shift_for(all.maximum), fading = fast_exp(earlier - shift);
    all.sums = all.sums * fading, all.total *= fading;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = fast_exp(first + i < count ? shares[i].maximum - shift : -INFINITY);
      all.sums = all.sums + shares[i].sums * weight, all.total += shares[i].total * weight;
    }
  }
  return all;
}

template <class T>
__device__ void write_out(T* target, const Share& share) {
  store(target, narrow<T>(share.sums * (share.total == 0.f ? 0.f : fast_reciprocal(share.total))));
}

// Of 16 keys. They wait in L1, as the keys and values leave no registers for them.
template <class T>
__device__ void prefetch_biases(const DecodeAttentionParams& p, const HeadGroup& heads, int first) {
  const int head = heads.first + min(int(threadIdx.x % kWarpSize / 4), heads.count - 1);
  const T* bias = heads.start<T>(p.bias, head) + min(first + int(threadIdx.x % 4) * 5, p.keys - 1);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(bias));
}

// Runs a warp over its tiles of keys, which lie `stride` apart along the row or its list. No tile spans two pages.
template <bool kIsPaged, class T, int kSize>
__device__ void attend_to_tiles(const DecodeAttentionParams& p, const HeadGroup& heads, DecodeWarp<T, kSize>& warp,
                                int place, int stride, bool writes_token) {
  constexpr int kKeys = DecodeWarp<T, kSize>::kKeys;
  static_assert(kPageTokens % kKeys == 0);
  __shared__ TokenRow<T, kSize> rows[DecodeWarp<T, kSize>::kHeads + 2];
  __shared__ int position;  // of the new token, or -1
  const int lane = threadIdx.x % kWarpSize;
  const HeadGroup key_row = {p.rows_per_key == 1 ? heads.batch : heads.batch / p.rows_per_key};
  const T *k = key_row.start<T>(p.k, heads.kv_head), *v = key_row.start<T>(p.v, heads.kv_head);
  const int64_t* pages = p.pages.rows + heads.batch * p.pages.stride;
  const int keys = kIsPaged ? int(pages[0]) : p.keys, shift = p.keys - keys;
  const uint8_t* mask = p.key_mask + heads.batch * p.mask_stride + shift;
  const auto is_visible = [&](int first) {
    const bool exists = lane < kKeys && first + lane < keys;
    return exists && p.key_mask ? __ldcg(mask + unsigned(first + lane)) : uint8_t(exists);
  };
  const auto page_of = [&](unsigned key) { return kIsPaged && key < keys ? pages[1 + key / kPageTokens] : 0; };
  const auto load_tile = [&](unsigned first, int64_t page, uint32_t visible) {
    if constexpr (kIsPaged) return warp.load(in_page(k, page), in_page(v, page), first % kPageTokens, visible);
    warp.load(k, v, first, visible);
  };
  const auto prefetch_tile = [&](unsigned first, int64_t page, int count) {
    if (lane >= 2 || (lane ? p.v : p.k).token_stride != p.head_size) return;
    const T* start = kIsPaged ? in_page(lane ? v : k, page) : lane ? v : k;
    prefetch(start + int64_t(kIsPaged ? first % kPageTokens : first) * p.head_size, count * p.head_size * sizeof(T));
  };
  if (!p.is_settled) await_earlier_kernels();

  const bool is_listed = !kIsPaged && p.lists.data;
  const int* list = is_listed ? p.lists[int64_t(heads.batch) * p.kv_heads + heads.kv_head] : nullptr;
  const int end = list ? list[0] * kListKeys : keys;
  const auto key_at = [&](unsigned place) -> int {
    if (!is_listed) return place;
    return place < end ? list[BlockLists::kHeader + place / kListKeys] * kListKeys + place % kListKeys : keys;
  };
  int first = key_at(place), next = key_at(place + stride);
  int64_t page = page_of(first), next_page = page_of(next);
  // The mask may not be final yet, so these are guesses.
  const uint8_t guesses[2] = {is_visible(first), is_visible(next)};
  TokenPacks<T, kSize> token(p, heads, rows, writes_token);
  if constexpr (kIsPaged) token.aim_at_page(keys, page_of(keys - 1));
  warp.start(p.sinks && place == 0 ? static_cast<const T*>(p.sinks) + heads.first : nullptr);
  uint32_t loaded = __ballot_sync(~0u, guesses[0]);
  load_tile(first, page, loaded);
  if (const uint32_t later = __ballot_sync(~0u, guesses[1]); later && p.is_settled) {
    prefetch_tile(next, next_page, 32 - __clz(later));
  }
  await_earlier_kernels();

  token.load();
  if constexpr (!kIsPaged) token.aim_at_position();
  uint8_t sees = is_visible(first);
  if (p.bias.data) prefetch_biases<T>(p, heads, first + shift);
  token.finish(position);
  __syncthreads();

  while (true) {
    const uint32_t visible = __ballot_sync(~0u, sees);
    const bool is_last = (place += stride) >= end;
    int after_next = 0;
    int64_t page_after_next = 0;
    if (!is_last) sees = is_visible(next), after_next = key_at(place + stride), page_after_next = page_of(after_next);
    if (visible) {
      if (visible != loaded) {
        load_tile(first, page, visible);
        if (p.bias.data) prefetch_biases<T>(p, heads, first + shift);
      }
      if (const unsigned key = position - first; key < kKeys && visible >> key & 1) {
        warp.replace(key, rows[heads.count], rows[heads.count + 1]);
      }
      warp.attend(rows, first + shift, visible);
    }
    if (is_last) break;
    first = next, next = after_next, page = next_page, next_page = page_after_next, loaded = 0;
  }
}

// A block takes one split of the keys for a group of heads. Splits take turns, so that they stay even however much of
// the row is filled. In a cluster, each block then gathers all splits' shares of some of the features.
template <class T, int kSize, bool kIsPaged>
__global__ void __launch_bounds__(DecodeWarp<T, kSize>::kMostWarps* kWarpSize)
    decode_attention_kernel(const __grid_constant__ DecodeAttentionParams p) {
#if __CUDA_ARCH__ >= 800
  using Warp = DecodeWarp<T, kSize>;
  constexpr int kQuads = kSize / 4;
  extern __shared__ Share inbox[];  // of a cluster. The warps' results follow.

  const int warp_index = threadIdx.x / kWarpSize, warps = p.plan.warps, splits = p.plan.splits;
  const unsigned sharers = p.heads / p.kv_heads, groups = (sharers + Warp::kHeads - 1) / Warp::kHeads;
  const unsigned split = blockIdx.x % splits, group = blockIdx.x / splits % groups, slab = blockIdx.x / splits / groups;
  const int kv_head = slab % p.kv_heads, skipped = group * Warp::kHeads;
  const HeadGroup heads = {int(slab / p.kv_heads), kv_head, int(kv_head * sharers + skipped),
                           min(int(sharers) - skipped, Warp::kHeads), group == 0};
  const int quads = heads.count * kQuads;
  auto* results = reinterpret_cast<WarpResult<kSize>*>(inbox + (p.plan.is_cluster ? quads : 0));

#if __CUDA_ARCH__ >= 900
  __shared__ TransactionBarrier delivered;
  if (p.plan.is_cluster) {
    if (threadIdx.x == 0) delivered.init(1);
    __syncwarp();  // the compiler makes that an instruction of the whole warp
    if (threadIdx.x == 0) delivered.arrive_expecting(quads * sizeof(Share));
    __syncwarp();
    open_cluster();
  }
#endif

  const int64_t first_feature = (int64_t(heads.batch) * p.heads + heads.first) * p.head_size;
  T* out = ready(static_cast<T*>(p.out) + first_feature);
  Warp warp(p, heads);
  attend_to_tiles<kIsPaged>(p, heads, warp, (warp_index * splits + split) * Warp::kKeys, splits * warps * Warp::kKeys,
                            split == splits - 1);
  warp.publish(results + warp_index * heads.count);
  __syncthreads();

  const auto index_of = [&](unsigned quad) { return quad / kQuads * p.head_size + quad % kQuads * 4; };
#pragma unroll 1
  for (unsigned quad = threadIdx.x; quad < quads; quad += blockDim.x) {
    const Share share = merged<4>(warps, [&](int warp) {
      const WarpResult<kSize>& result = results[warp * heads.count + quad / kQuads];
      return Share{result.sums[quad % kQuads], result.maximum, result.total};
    });
    if (p.plan.is_cluster) {
#if __CUDA_ARCH__ >= 900
      Share& slot = inbox[(quad & -splits) + split];
      send_to_block(quad & (splits - 1), &slot.sums, share.sums, delivered);
      send_to_block(quad & (splits - 1), &slot.maximum, {share.maximum, share.total}, delivered);
#endif
    } else if (quad % kQuads * 4 < p.head_size) {
      if (splits == 1) write_out(out + index_of(quad), share);
      if (splits > 1) static_cast<Share*>(p.scratch)[(first_feature + index_of(quad)) / 4 * splits + split] = share;
    }
  }
#if __CUDA_ARCH__ >= 900
  if (!p.plan.is_cluster) return;
  __builtin_assume(splits > 1 && splits <= kLargestCluster);
  const Group<> team{splits};  // with a lane for each split
#pragma unroll 1
  for (int slot = threadIdx.x; (slot & -kWarpSize) < quads; slot += blockDim.x) {
    delivered.wait(0);
    Share share = inbox[min(slot, quads - 1)];
    const float weight = fast_exp(share.maximum - shift_for(team.reduce_in_warp(share.maximum, Larger{})));
    share = team.reduce_in_warp(Share{share.sums * weight, 0.f, share.total * weight},
                                [](Share a, Share b) { return Share{a.sums + b.sums, 0.f, a.total + b.total}; });
    if (team.rank() == split && slot < quads && slot % kQuads * 4 < p.head_size) {
      write_out(out + index_of(slot), share);
    }
  }
#endif
#else
  __trap();
#endif
}

template <class T>
__global__ void __launch_bounds__(kMergeBlock) merge_splits_kernel(const __grid_constant__ DecodeAttentionParams p) {
  const int64_t quad = int64_t(blockIdx.x) * kMergeBlock + threadIdx.x;
  await_earlier_kernels();
  if (4 * quad >= int64_t(p.batch) * p.heads * p.head_size) return;
  const Share* shares = static_cast<const Share*>(p.scratch) + quad * p.plan.splits;
  write_out(static_cast<T*>(p.out) + 4 * quad, merged<16>(p.plan.splits, [&](int split) { return shares[split]; }));
}

// Calls visit(TypeTag<T>, the head size that the kernel is compiled for).
template <class Visitor>
cudaError_t dispatch_decode(const DecodeAttentionParams& p, Visitor visit) {
  return dispatch_float(p.dtype, [&](auto tag) {
    return dispatch_value<64, 128, 256>(std::max(power_of_two_for(p.head_size, 256), 64),
                                        [&](auto size) { return visit(tag, size); });
  });
}

template <class T, int kSize>
int64_t group_count(const DecodeAttentionParams& p) {
  return int64_t(p.batch) * p.kv_heads * ceil_div(p.heads / p.kv_heads, DecodeWarp<T, kSize>::kHeads);
}

template <class T, int kSize>
DecodePlan plan_for(const DecodeAttentionParams& p, bool has_clusters) {
  using Warp = DecodeWarp<T, kSize>;
  const int rows = std::min(p.heads / p.kv_heads, Warp::kHeads) + 2;
  const int fewest_warps = std::max<int>(ceil_div(rows * TokenPacks<T, kSize>::kLanes, kWarpSize), 4);
  const int64_t groups = group_count<T, kSize>(p), tiles = ceil_div(p.keys, Warp::kKeys);
  const int room = multiprocessor_count() / groups;
  // Where blocks must queue, several small ones on a multiprocessor cover each other's waits.
  // In pages one row may be far longer than the others, and would then hold them all up.
  if (room == 0) return {fewest_warps, p.pages.rows ? std::clamp(p.keys / kKeysPerPagedSplit, 1, 8) : 1, false};
  if (has_clusters && room > 1 && tiles > fewest_warps) {
    const int splits =
        power_of_two_for(std::min<int64_t>(room / 2 + 1, ceil_div(tiles, fewest_warps)), kLargestCluster);
    if (tiles <= 2 * splits * Warp::kMostWarps) {
      return {int(std::clamp<int64_t>(ceil_div(tiles, splits), fewest_warps, Warp::kMostWarps)), splits, splits > 1};
    }
  }
  // A short row of a few wide heads is read sooner by twice the blocks.
  const int most_warps = kSize > 64 && groups <= 32 && p.keys <= 2048 ? 8 : Warp::kMostWarps;
  const int warps = std::clamp<int64_t>(tiles, fewest_warps, most_warps), rounds = ceil_div(tiles, warps);
  return {warps, rounds <= 2 ? 1 : std::min({room, rounds, kMostSplits}), false};  // merging takes about a round
}

}  // namespace

DecodePlan plan_decode_attention(const DecodeAttentionParams& p, bool is_portable) {
  DecodePlan plan = {};
  dispatch_decode(p, [&](auto tag, auto size) {
    plan = plan_for<typename decltype(tag)::type, decltype(size)::value>(p, !is_portable && can_launch_early());
    return cudaSuccess;
  });
  return plan;
}

int64_t decode_attention_scratch_bytes(const DecodeAttentionParams& p) {
  if (p.plan.is_cluster || p.plan.splits == 1) return 0;
  return int64_t(p.batch) * p.heads * (p.head_size / 4) * p.plan.splits * sizeof(Share);
}

cudaError_t decode_attention(const DecodeAttentionParams& p, cudaStream_t stream) {
  return dispatch_decode(p, [&](auto tag, auto size) {
    using T = typename decltype(tag)::type;
    constexpr int kSize = decltype(size)::value;
    const auto [warps, splits, is_cluster] = p.plan;
    const int heads = std::min(p.heads / p.kv_heads, DecodeWarp<T, kSize>::kHeads);
    const size_t bytes = heads * (warps * sizeof(WarpResult<kSize>) + is_cluster * kSize / 4 * sizeof(Share));
    const auto kernel =
        p.pages.rows ? decode_attention_kernel<T, kSize, true> : decode_attention_kernel<T, kSize, false>;
    const cudaError_t status = launch_clusters_early(kernel, grid_of(group_count<T, kSize>(p) * splits),
                                                     is_cluster ? splits : 1, warps * kWarpSize, bytes, stream, p);
    if (status != cudaSuccess || !decode_attention_scratch_bytes(p)) return status;
    const int64_t quads = int64_t(p.batch) * p.heads * (p.head_size / 4);
    return launch_early(merge_splits_kernel<T>, grid_of(ceil_div(quads, kMergeBlock)), kMergeBlock, stream, p);
  });
}

}  // namespace fastpatch
