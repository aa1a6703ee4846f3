// How the Hopper backward kernel's first thread plans jobs, and feeds their operands through shared memory.
//
// A job owns a tile of one side, queries or keys, and walks the tokens of the other side that its own ones meet.
#pragma once

#include "kernels/attention/attention_slabs.cuh"
#include "kernels/attention/attention_statistics.cuh"

namespace fastpatch {

constexpr int kStep = 64;  // the tokens that one step walks, and that one copy brings
enum SideIndex { kQuerySide, kKeySide, kNoSide };

// What a job knows of its side. The keys' mask and ranges are the transposes of the queries'.
struct Side {
  CUtensorMap maps[2];  // q and the incoming gradient, or k and v
  int tokens, heads;    // of its gradients
  unsigned tiles;       // of one head in one batch entry, or in all texts
  unsigned jobs, section_heads;
  const KeyRange* ranges;
  const uint32_t* mask;
  int mask_rows;
};

struct Sides {
  Side of[2];
};

struct BackwardJob {
  static constexpr int kConsumers = 2;

  SideIndex side;
  int batch, head, first, length;  // of the own tokens; a text's batch index is its first token
  int rounded_start;               // of a text
  int first_walked_head, walked_heads;
  int2 steps, consumer_steps[kConsumers];  // the first step of a head's walk, and one past the last
};

template <int kHeadSizeOf>
struct BackwardTiling {
  static constexpr int kHeadSize = kHeadSizeOf, kSlabs = kHeadSize / kSlabColumns;
  static constexpr int kConsumers = BackwardJob::kConsumers, kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
  // The gradients of 64 keys and values must fit in a warpgroup's registers. For large heads, each takes some features.
  static constexpr bool kSharesRows = kHeadSize == 256;
  static constexpr int kOwn = kSharesRows ? 64 : 64 * kConsumers;
  static constexpr int kFeatures = kSharesRows ? kHeadSize / kConsumers : kHeadSize;
  static constexpr int kStages = 512 / kSlabs / kStep, kOwnStages = kHeadSize == 64 ? 2 : 1, kJobStages = 4;

  struct Shared {
    char own[kOwnStages][2][kSlabs][kOwn * kSlabRowBytes];
    char walked[kStages][2][kSlabs][kStep * kSlabRowBytes];
    char outgoing[kConsumerWarps][8 * kSlabRowBytes];
    QueryStatistics statistics[kStages][kStep / 2];
    BackwardJob jobs[kJobStages];
    Ring<kJobStages> job_ring;
    Ring<kOwnStages> own_ring;
    Ring<kStages> walked_ring;
  };
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// The tokens of the other side that one of the job's meets, unless a mask hides them. Neither end ever decreases.
inline __device__ KeyRange range_of(const AttentionParams& p, const Side& side, const BackwardJob& job, int token) {
  token = min(token, job.length - 1);
  if (side.ranges) {
    const KeyRange range = side.ranges[job.batch + token];
    return {range.first - job.batch, range.end - job.batch};
  }
  const int past = p.keys - p.queries;
  if (job.side == kKeySide) return {p.causal ? max(token - past, 0) : 0, p.queries};
  return {0, p.causal ? token + past + 1 : p.keys};
}

// The steps that the 64 own tokens from `first` on have a part in.
inline __device__ int2 steps_of(const AttentionParams& p, const Sides& sides, const BackwardJob& job, int first) {
  if (first >= job.length) return {};
  const Side& side = sides.of[job.side];
  int begin = range_of(p, side, job, first).first, end = range_of(p, side, job, first + kMaskGroup - 1).end;
  if (side.mask) {
    const uint32_t* header = side.mask + job.batch * mask_words(side.mask_rows, sides.of[1 - job.side].tokens);
    const uint32_t* range = header + 2 * (min(first, side.mask_rows - 1) / kMaskGroup);
    begin = max(begin, int(range[0])), end = min(end, int(range[1]));
  } else if (const uint32_t* seen_keys = mask_ranges(p, job.batch)) {
    if (first + kMaskGroup <= seen_keys[0] || first >= seen_keys[1]) return {};
  }
  return begin < end ? int2{begin / kStep, (end + kStep - 1) / kStep} : int2{};
}

// Keys come before queries, and causal tiles with long walks before those with short ones, so that the last jobs are
// small. A section is as many heads as share L2 without evicting each other's walked tokens.
template <class Shape>
__device__ BackwardJob plan_job(const AttentionParams& p, const Sides& sides, unsigned index) {
  BackwardJob job;
  job.side = index < sides.of[kKeySide].jobs ? kKeySide : kQuerySide;
  if (job.side == kQuerySide) index -= sides.of[kKeySide].jobs;
  const Side& side = sides.of[job.side];
  const unsigned section = side.section_heads, first_slab = index / (side.tiles * section) * section;
  const unsigned within = index - first_slab * side.tiles, slabs = min(section, side.heads * p.batch - first_slab);
  const unsigned slab = first_slab + within % slabs, tile = within / slabs;
  job.head = slab % side.heads;
  if (p.texts.count) {
    constexpr int kParts = kTextTile / Shape::kOwn;
    const TextTileEntry text = p.texts.tiles[tile / kParts];
    const int mirrored = (text.length - 1) / kTextTile * kTextTile - text.first_token;
    job.batch = text.start, job.length = text.length, job.rounded_start = text.rounded_start;
    job.first = (job.side == kKeySide ? mirrored : text.first_token) + tile % kParts * Shape::kOwn;
  } else {
    job.batch = slab / side.heads, job.length = side.tokens, job.rounded_start = 0;
    job.first = (job.side == kKeySide ? tile : side.tiles - 1 - tile) * Shape::kOwn;
  }
  job.walked_heads = job.side == kKeySide ? p.heads / side.heads : 1;
  job.first_walked_head = job.side == kKeySide ? job.head * job.walked_heads : job.head / (p.heads / p.kv_heads);

  int2 low = steps_of(p, sides, job, job.first);
  int2 high = Shape::kSharesRows ? low : steps_of(p, sides, job, job.first + kMaskGroup);
  if (!low.y) low = {high.x, high.x};
  if (!high.y) high = {low.x, low.x};
  job.consumer_steps[0] = low, job.consumer_steps[1] = high;
  job.steps = {min(low.x, high.x), max(low.y, high.y)};
  return job;
}

inline __device__ void copy_bytes(void* target, const void* source, int bytes, TransactionBarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(target)),
               "l"(source), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

template <int kSlabs, int kSlabBytes>
__device__ void fetch_pair(char (&pair)[2][kSlabs][kSlabBytes], const Side& side, TransactionBarrier& full,
                           Origin origin, int first, int head) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#pragma unroll
    for (int row = 0; row < kSlabBytes / kSlabRowBytes; row += kStep)
      fetch_rows(pair[i], row, side.maps[i], full, origin, first + row, head);
  }
}

// A block takes its next job only once the last one's loads have all begun, so that none waits behind a long one.
template <class Shape>
__device__ void plan_and_feed(const AttentionBackwardParams& p, const Sides& sides, typename Shape::Shared& shared) {
  for (unsigned round = 0, use = 0;; ++round) {
    const unsigned index = round ? gridDim.x + atomicAdd(p.tile_counter, 1u) : blockIdx.x;
    TransactionBarrier& planned = shared.job_ring.claim(round);
    BackwardJob& job = shared.jobs[round % Shape::kJobStages];
    if (index >= sides.of[kKeySide].jobs + sides.of[kQuerySide].jobs) {
      job.side = kNoSide;
      return planned.arrive();
    }
    job = plan_job<Shape>(p, sides, index);
    planned.arrive();

    const bool owns_keys = job.side == kKeySide;
    const Origin origin = origin_of(p.texts.count, job.batch, job.length);
    TransactionBarrier& loaded = shared.own_ring.claim(round);
    loaded.arrive_expecting(sizeof(shared.own[0]));
    fetch_pair(shared.own[round % Shape::kOwnStages], sides.of[job.side], loaded, origin, job.first,
               owns_keys ? job.first_walked_head / (p.heads / p.kv_heads) : job.head);
#pragma unroll 1
    for (int head = job.first_walked_head; head < job.first_walked_head + job.walked_heads; ++head) {
      const QueryStatistics* statistics = statistics_row(p, job.batch, head, job.rounded_start);
#pragma unroll 1
      for (int first = job.steps.x * kStep; first < job.steps.y * kStep; first += kStep, ++use) {
        constexpr int kStatisticsBytes = sizeof(shared.statistics[0]);
        TransactionBarrier& full = shared.walked_ring.claim(use);
        full.arrive_expecting(sizeof(shared.walked[0]) + (owns_keys ? kStatisticsBytes : 0));
        fetch_pair(shared.walked[use % Shape::kStages], sides.of[!owns_keys], full, origin, first, head);
        if (owns_keys)
          copy_bytes(shared.statistics[use % Shape::kStages], statistics + first / 2, kStatisticsBytes, full);
      }
    }
  }
}

#endif

}  // namespace fastpatch
