// How the Hopper attention kernel's first warpgroup plans tiles, and feeds their operands through shared memory.
#pragma once

#include "kernels/attention/attention_slabs.cuh"

namespace fastpatch {

template <int kHeadSizeOf, class Walk, int kConsumersOf = 2>
struct Tiling {
  static constexpr int kHeadSize = kHeadSizeOf;
  static constexpr bool kListed = Walk::kListed, kTexts = Walk::kTexts;
  static constexpr int kConsumers = kConsumersOf;
  static constexpr int kQueries = 64 * kConsumers, kKeys = kHeadSize > 128 ? 64 : 128;
  static constexpr int kKeysInBox = kListed ? kListKeys : kKeys, kSlabs = ceil_div(kHeadSize, kSlabColumns);
  // Measured: more stages gain nothing.
  static constexpr int kStages = 2, kQueryStages = kHeadSize == 256 ? 1 : 2, kJobStages = 4;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  using Tile = typename Walk::template Tile<kQueries>;
  using Blocks = typename Walk::template Blocks<kKeys>;
  using Filter = typename Walk::template Filter<kKeys>;

  // A count of blocks below zero ends the work.
  struct Job {
    Tile tile;
    Blocks blocks;
  };
  // The bias tables follow this.
  struct Shared {
    char q[kQueryStages][kSlabs][kQueries * kSlabRowBytes];
    char k[kStages][kSlabs][kKeys * kSlabRowBytes], v[kStages][kSlabs][kKeys * kSlabRowBytes];
    char outgoing[kConsumerWarps][8 * kSlabRowBytes];
    Job jobs[kJobStages];
    Ring<kJobStages> job_ring;
    Ring<kQueryStages> q_ring;
    Ring<kStages> k_ring, v_ring, bias_ring;
  };
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Without a counter, rounds alternate in direction, which evens out the lengths of one section's causal tiles.
inline __device__ unsigned next_tile(const AttentionParams& p, unsigned round) {
  if (round && p.tile_counter) return gridDim.x + atomicAdd(p.tile_counter, 1u);
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

// Uses of every ring but the jobs' leave out tiles without keys.
template <class Shape>
__device__ void plan_and_feed_queries(const AttentionParams& p, const CUtensorMap& map, typename Shape::Shared& shared,
                                      unsigned tiles) {
  for (unsigned round = 0, use = 0;; ++round) {
    // To take a tile more than one ahead could keep it from a block that runs out of work. Texts have fixed shares.
    if (Shape::kQueryStages > 1 && !Shape::kTexts) shared.q_ring.claim(use);
    const unsigned index = next_tile(p, round);
    TransactionBarrier& planned = shared.job_ring.claim(round);
    auto& job = shared.jobs[round % Shape::kJobStages];
    if (index >= tiles) {
      job.blocks.count = -1;
      return planned.arrive();
    }
    typename Shape::Tile tile(p, index);
    // These tiles rarely divide a length. The partial one is then the first, which has the fewest keys.
    if (Shape::kConsumers == 3 && p.causal) tile.first_query -= Shape::kQueries - 1 - (p.queries - 1) % Shape::kQueries;
    const typename Shape::Blocks blocks(p, tile);
    job = {tile, blocks};
    planned.arrive();
    if (blocks.count == 0) continue;
    TransactionBarrier& full = shared.q_ring.claim(use);
    auto& stage = shared.q[use++ % Shape::kQueryStages];
    full.arrive_expecting(sizeof(stage));
    fetch_rows(stage, 0, map, full, origin_of(Shape::kTexts, tile.batch, tile.queries(p)), tile.first_query, tile.head);
  }
}

template <class Shape>
__device__ typename Shape::Job take_job(typename Shape::Shared& shared, unsigned round) {
  shared.job_ring.await(round);
  const auto job = shared.jobs[round % Shape::kJobStages];
  shared.job_ring.release(round);
  return job;
}

template <class Shape, class Visitor>
__device__ void for_each_job_with_keys(typename Shape::Shared& shared, Visitor visit) {
  for (unsigned round = 0;; ++round) {
    const auto job = take_job<Shape>(shared, round);
    if (job.blocks.count < 0) return;
    if (job.blocks.count) visit(job.tile, job.blocks);
  }
}

// Of keys or of values.
template <class Shape, class Stage, int kStages>
__device__ void feed_blocks(const AttentionParams& p, const CUtensorMap& map, typename Shape::Shared& shared,
                            Stage (&stages)[kStages], Ring<kStages>& ring) {
  unsigned use = 0;
  for_each_job_with_keys<Shape>(shared, [&](const auto& tile, const auto& blocks) {
    const Origin origin = origin_of(Shape::kTexts, tile.batch, tile.keys(p));
#pragma unroll 1
    for (int step = 0; step < blocks.count; ++step, ++use) {
      const KeySpan span = blocks.span(step);
      TransactionBarrier& full = ring.claim(use);
      full.arrive_expecting(sizeof(Stage));
#pragma unroll
      for (int key = 0; key < Shape::kKeys; key += Shape::kKeysInBox) {
        fetch_rows(stages[use % kStages], key, map, full, origin, span.key_at(key), tile.kv_head);
      }
    }
  });
}

template <class Shape>
__device__ float* bias_stage(const AttentionParams& p, typename Shape::Shared& shared, unsigned use) {
  return reinterpret_cast<float*>(&shared + 1) + use % Shape::kStages * (BiasTable<Shape::kKeys>::bytes(p) / 4);
}

template <class Shape>
__device__ void feed_bias(const AttentionParams& p, typename Shape::Shared& shared) {
  unsigned use = 0;
  for_each_job_with_keys<Shape>(shared, [&](const auto& tile, const auto&) {
    TransactionBarrier& full = shared.bias_ring.claim(use);
    BiasTable<Shape::kKeys>::fill(bias_stage<Shape>(p, shared, use++), p, tile.head, threadIdx.x % kWarpSize,
                                  kWarpSize);
    full.arrive();
  });
}

#endif

}  // namespace fastpatch
