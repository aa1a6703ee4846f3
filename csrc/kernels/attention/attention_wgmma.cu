// The Hopper attention kernel. One warpgroup plans tiles and feeds them through the copy engine. Each other one takes
// 64 queries, and runs the softmax of one key block while the tensor cores work on its neighbours. A block stays for
// many tiles, so that the next one loads and starts while the last is written.
#include "kernels/attention/attention_feed.cuh"

namespace fastpatch {
namespace {

struct TensorMaps {
  CUtensorMap q, k, v;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Like wgmma_registers(), for 96 columns too. Those are a slab and a half.
template <class T, int kColumns>
__device__ void wgmma_values(float* d, const uint32_t* a, uint64_t b) {
  // clang-format off
#define FASTPATCH_N96(type) asm volatile("wgmma.mma_async.sync.aligned.m64n96" type " {" FASTPATCH_FIRST30 \
    FASTPATCH_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47}, {%48,%49,%50,%51}, %52, 1, 1, 1, 1;" \
    : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND16(d, 32) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  if constexpr (kColumns == 96) { FASTPATCH_FOR_TYPE(T, FASTPATCH_N96) } else { wgmma_registers<T, kColumns>(d, a, b); }
#undef FASTPATCH_N96
  // clang-format on
}

template <class T, class Shape>
__device__ void consume(const AttentionParams& p, typename Shape::Shared& shared, int consumer) {
  constexpr int kHeadSize = Shape::kHeadSize, kKeys = Shape::kKeys, kConsumers = Shape::kConsumers;
  using Job = typename Shape::Job;
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0) - kWarpgroupSize / kWarpSize;
  const bool biased = Shape::Filter::kMayHaveBias && p.bias, leads = threadIdx.x % kWarpSize == 0;

  unsigned round = 0, tile_use = 0, use = 0;
  float scores[kKeys / 2], out[kHeadSize / 2];
  uint32_t weights[kKeys / 4];
  const auto start_scores = [&] {
    const SlabDescriptor q(shared.q[tile_use % Shape::kQueryStages][0] + consumer * 64 * kSlabRowBytes, 16);
    const SlabDescriptor k(shared.k[use % Shape::kStages], 16);
    wgmma_begin();
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 16) {
      const int slab = feature / kSlabColumns, within = feature % kSlabColumns * 2;
      wgmma_shared<T, kKeys>(scores, q.at(slab * sizeof(shared.q[0][0]) + within),
                             k.at(slab * sizeof(shared.k[0][0]) + within), feature > 0);
    }
    wgmma_commit();
  };
  // Values run one step behind keys.
  const auto start_output = [&] {
    // A head of more than 128 features takes two products, of which the second starts on a slab.
    constexpr int kFirst = kHeadSize == 160 ? 64 : std::min(kHeadSize, 128), kSlabBytes = sizeof(shared.v[0][0]);
    const SlabDescriptor v(shared.v[(use - 1) % Shape::kStages], kSlabBytes);
    shared.v_ring.await(use - 1);
    pin(out), pin(weights);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      wgmma_values<T, kFirst>(out, weights + key / 4, v.at(key * kSlabRowBytes));
      if constexpr (kHeadSize > kFirst) {
        wgmma_values<T, kHeadSize - kFirst>(out + kFirst / 2, weights + key / 4,
                                            v.at(kFirst / kSlabColumns * kSlabBytes + key * kSlabRowBytes));
      }
    }
    wgmma_commit();
  };
  const auto start_tile = [&] {
    shared.q_ring.await(tile_use), shared.k_ring.await(use);
    start_scores();
  };
  const auto end_output = [&] {
    pin(out), pin(weights);
    if (leads) shared.v_ring.release(use - 1);
  };
  // Warpgroups take turns to start their products, so that one's softmax meets another's tensor-core time.
  const auto take_turn = [&] { barrier_sync(1 + consumer, 2 * kWarpgroupSize); };
  const auto pass_turn = [&] { barrier_arrive(1 + (consumer + 1) % kConsumers, 2 * kWarpgroupSize); };

  const auto softmax_of = [&](const Job& job) {
    return Softmax<typename Shape::Filter>{{p, job.tile, warp},
                                           BiasTable<kKeys>::centre(bias_stage<Shape>(p, shared, tile_use), p)};
  };
  // Tiles without keys get their zeros on the way.
  const auto next_job = [&] {
    for (;;) {
      const Job job = take_job<Shape>(shared, round++);
      if constexpr (Shape::kTexts) {
        if (job.blocks.count > 0) job.tile.prefetch_ranges(p, warp);
      }
      if (job.blocks.count) return job;
      const float zeros[kHeadSize / 2] = {};
      softmax_of(job).template write<T>(zeros, job.tile.batch, job.tile.head);
    }
  };

  Job job = next_job();
  if (job.blocks.count < 0) return;
  if (consumer == kConsumers - 1) pass_turn();
  start_tile();
  wgmma_wait<0>();
  pin(scores);
  for (;;) {
    auto softmax = softmax_of(job);
    const auto end_scores = [&](int step) {
      if (leads) shared.k_ring.release(use);
      if (leads && step + 1 == job.blocks.count) shared.q_ring.release(tile_use);
    };
    KeySpan span = job.blocks.span(0);
    auto key_bits = softmax.load_key_bits(span);
    end_scores(0);
    if (biased) shared.bias_ring.await(tile_use);
    softmax.update(scores, span, key_bits);
    to_operand<T>(scores, weights);
#pragma unroll
    for (float& element : out) element = 0.f;
    ++use;

    for (int step = 1; step < job.blocks.count; ++step, ++use) {
      span = job.blocks.span(step), key_bits = softmax.load_key_bits(span);
      shared.k_ring.await(use);
      take_turn();
      start_scores();
      start_output();
      pass_turn();
      wgmma_wait<1>();
      pin(scores);
      end_scores(step);
      softmax.update(scores, span, key_bits);
      pin(scores);
      wgmma_wait<0>();
      end_output();
      softmax.correct(out);
      to_operand<T>(scores, weights);
    }
    if (biased) shared.bias_ring.release(tile_use);
    ++tile_use;

    const auto tile = job.tile;
    job = next_job();
    const auto write = [&] {
      end_output();
      const WarpRows<T> rows = {head_start<T>(p.out, tile.batch, tile.head), p.out.token_stride, softmax.first_query,
                                softmax.queries(), p.head_size};
      write_lines(rows, out, shared.outgoing[warp],
                  [&](int half) { return softmax.finish(half, tile.batch, tile.head); });
    };
    if (job.blocks.count < 0) {
      start_output();
      wgmma_wait<0>();
      write();
      break;
    }
    start_output();
    start_tile();
    wgmma_wait<1>();
    write();
    wgmma_wait<0>();
    pin(scores);
  }
  if (consumer == 0) take_turn();  // the last turn that was passed on
}

#endif

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attention_wgmma_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ TensorMaps maps,
                           unsigned tiles) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  const bool biased = Shape::Filter::kMayHaveBias && p.bias;
  if (threadIdx.x == 0) {
    constexpr int kWarps = Shape::kConsumerWarps;
    shared.job_ring.init(1, kWarps * kWarpSize + 2 + (biased ? kWarpSize : 0));  // all that take_job()
    shared.q_ring.init(1, kWarps), shared.k_ring.init(1, kWarps), shared.v_ring.init(1, kWarps);
    shared.bias_ring.init(kWarpSize, kWarps * kWarpSize);
    fence_shared_writes();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);  // tells the compiler that it is uniform
  if (warpgroup == 0) {
    give_up_registers<Shape::kProducerRegisters>();
    // A warp for each operand, so that none waits behind another's full ring.
    if (threadIdx.x == 0) {
      plan_and_feed_queries<Shape>(p, maps.q, shared, tiles);
    } else if (threadIdx.x == kWarpSize) {
      feed_blocks<Shape>(p, maps.k, shared, shared.k, shared.k_ring);
    } else if (threadIdx.x == 2 * kWarpSize) {
      feed_blocks<Shape>(p, maps.v, shared, shared.v, shared.v_ring);
    } else if (threadIdx.x >= 3 * kWarpSize && biased) {
      feed_bias<Shape>(p, shared);
    }
  } else {
    claim_registers<Shape::kConsumerRegisters>();
    consume<T, Shape>(p, shared, warpgroup - 1);
  }
#else
  __trap();
#endif
}

template <class T, class Shape>
cudaError_t launch(AttentionParams p, cudaStream_t stream) {
  TensorMaps maps;
  if (!describe_tokens(maps.q, p.q, p, p.heads, p.queries, Shape::kQueries) ||
      !describe_tokens(maps.k, p.k, p, p.kv_heads, p.keys, Shape::kKeysInBox) ||
      !describe_tokens(maps.v, p.v, p, p.kv_heads, p.keys, Shape::kKeysInBox)) {
    return cudaErrorInvalidValue;
  }
  const int bytes =
      kSlabAlignment + sizeof(typename Shape::Shared) + Shape::kStages * BiasTable<Shape::kKeys>::bytes(p);
  const unsigned tiles = Shape::Tile::count(p);
  const unsigned blocks = std::min<unsigned>(tiles, multiprocessor_count());
  // Fixed shares cannot even out lists, or causal tiles over several sections.
  const bool uneven = Shape::kListed || (p.causal && p.section_heads < int64_t(p.heads) * p.batch);
  if (!uneven || tiles == blocks) p.tile_counter = nullptr;
  if (p.tile_counter) cudaMemsetAsync(p.tile_counter, 0, sizeof(unsigned), stream);
  return launch_early_with_shared(attention_wgmma_kernel<T, Shape>, blocks, Shape::kThreads, bytes, stream, p, maps,
                                  tiles);
}

}  // namespace

cudaError_t attention_wgmma(const AttentionParams& p, cudaStream_t stream) {
  require_context();
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    using T = typename decltype(tag)::type;
    constexpr int kHeadSize = decltype(head_size)::value;
    if (p.lists.data) return launch<T, Tiling<kHeadSize, ListedWalk>>(p, stream);
    if (p.texts.count) return launch<T, Tiling<kHeadSize, TextWalk>>(p, stream);
    // Small heads are bound by the softmax, which a third warpgroup hides better, unless its tiles are left part empty.
    if constexpr (kHeadSize == 64) {
      if (ceil_div(p.queries, 192) * 192 * 5 < ceil_div(p.queries, 128) * 128 * 6)
        return launch<T, Tiling<kHeadSize, DenseWalk, 3>>(p, stream);
    }
    // Image models have heads of 72, 80 and 160 features, which would leave much of a product empty.
    if constexpr (kHeadSize > 64) {
      constexpr int kNarrower = kHeadSize == 128 ? 96 : 160;
      if (p.head_size <= kNarrower) return launch<T, Tiling<kNarrower, DenseWalk>>(p, stream);
    }
    return launch<T, Tiling<kHeadSize, DenseWalk>>(p, stream);
  });
}

}  // namespace fastpatch
