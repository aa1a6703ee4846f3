// The Hopper attention kernel. One thread feeds tiles through the copy engine. Each other warpgroup takes 64 queries,
// and runs the softmax of one key block while the tensor cores work on its neighbours. A block stays for many tiles,
// so that the next one loads while the last is written.
#include <cudaTypedefs.h>

#include "common/hopper.cuh"
#include "kernels/attention_tile.cuh"

namespace fastpatch {
namespace {

template <int kHeadSizeOf, bool kIsListed>
struct Tiling {
  static constexpr int kHeadSize = kHeadSizeOf;
  static constexpr bool kListed = kIsListed;
  // Small heads are bound by the softmax, which a third warpgroup hides better. A list serves only two.
  static constexpr int kConsumers = kHeadSize == 64 && !kListed ? 3 : 2;
  static constexpr int kQueries = 64 * kConsumers, kKeys = kHeadSize == 256 ? 64 : 128;
  static constexpr int kKeysInBox = kListed ? kListKeys : kKeys;
  static constexpr int kStages = 2, kSlabs = kHeadSize / kSlabColumns;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
  static constexpr int kProducerRegisters = kConsumers == 3 ? 32 : 40, kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  struct Ring {
    TransactionBarrier full[kStages], empty[kStages];
  };
  struct Shared {
    char q[kSlabs][kQueries * kSlabRowBytes];
    char k[kStages][kSlabs][kKeys * kSlabRowBytes], v[kStages][kSlabs][kKeys * kSlabRowBytes];
    TransactionBarrier q_full, q_empty;
    Ring k_ring, v_ring, bias_ring;
  };
};

struct TensorMaps {
  CUtensorMap q, k, v;
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Calls visit(tile, its key blocks) for each of this block's tiles. Rounds alternate in direction, which evens out
// the lengths of causal tiles.
template <class Shape, class Visitor>
__device__ void for_each_tile(const AttentionParams& p, unsigned tiles, Visitor visit) {
  for (unsigned round = 0; round * gridDim.x < tiles; ++round) {
    const unsigned index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (index >= tiles) return;
    const QueryTile<Shape::kQueries> tile(p, index);
    visit(tile, KeyBlocks<Shape::kKeys, Shape::kListed>(p, tile));
  }
}

// The bias tables, one for each stage, follow the rest.
template <class Shape>
__device__ float* bias_stage(const AttentionParams& p, typename Shape::Shared& shared, int use) {
  return reinterpret_cast<float*>(&shared + 1) + use % Shape::kStages * (BiasTable<Shape::kKeys>::bytes(p) / 4);
}

// Counts of tiles and of steps run on from tile to tile, and leave out tiles without keys.
template <class Shape>
__device__ void produce(const AttentionParams& p, const TensorMaps& maps, typename Shape::Shared& shared,
                        unsigned tiles) {
  int tiles_done = 0, steps_done = 0;
  for_each_tile<Shape>(p, tiles, [&](const auto& tile, const auto& blocks) {
    if (blocks.count == 0) return;
    const auto fetch = [&](auto& slabs, int into, const CUtensorMap& map, TransactionBarrier& full, int from,
                           int head) {
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        copy_box(slabs[slab] + into * kSlabRowBytes, map, full, slab * kSlabColumns, from, head, tile.batch);
      }
    };
    const auto refill = [&](auto& stages, const CUtensorMap& map, typename Shape::Ring& ring, int step) {
      const unsigned use = steps_done + step, stage = use % Shape::kStages;
      const KeySpan span = blocks.span(step);
      if (use >= Shape::kStages) ring.empty[stage].wait(use / Shape::kStages - 1);
      ring.full[stage].arrive_expecting(sizeof(stages[stage]));
#pragma unroll
      for (int key = 0; key < Shape::kKeys; key += Shape::kKeysInBox) {
        fetch(stages[stage], key, map, ring.full[stage], span.key_at(key), tile.kv_head);
      }
    };
    refill(shared.k, maps.k, shared.k_ring, 0);
    if (tiles_done) shared.q_empty.wait(tiles_done - 1);
    shared.q_full.arrive_expecting(sizeof(shared.q));
    fetch(shared.q, 0, maps.q, shared.q_full, tile.first_query, tile.head);
#pragma unroll 1
    for (int step = 0; step < blocks.count; ++step) {  // in the order of use: keys run one step ahead
      if (step + 1 < blocks.count) refill(shared.k, maps.k, shared.k_ring, step + 1);
      refill(shared.v, maps.v, shared.v_ring, step);
    }
    ++tiles_done, steps_done += blocks.count;
  });
}

template <class Shape>
__device__ void produce_bias(const AttentionParams& p, typename Shape::Shared& shared, unsigned tiles, int thread,
                             int threads) {
  unsigned use = 0;
  for_each_tile<Shape>(p, tiles, [&](const auto& tile, const auto& blocks) {
    if (blocks.count == 0) return;
    if (use >= Shape::kStages) shared.bias_ring.empty[use % Shape::kStages].wait(use / Shape::kStages - 1);
    BiasTable<Shape::kKeys>::fill(bias_stage<Shape>(p, shared, use), p, tile.head, thread, threads);
    shared.bias_ring.full[use++ % Shape::kStages].arrive();
  });
}

template <class T, class Shape>
__device__ void consume(const AttentionParams& p, typename Shape::Shared& shared, unsigned tiles, int consumer) {
  constexpr int kHeadSize = Shape::kHeadSize, kKeys = Shape::kKeys, kStages = Shape::kStages,
                kConsumers = Shape::kConsumers;
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0) - kWarpgroupSize / kWarpSize;

  float scores[kKeys / 2], out[kHeadSize / 2];
  uint32_t weights[kKeys / 4];
  const auto start_scores = [&](unsigned step) {
    const SlabDescriptor q(shared.q[0] + consumer * 64 * kSlabRowBytes, 16), k(shared.k[step % kStages], 16);
    wgmma_begin();
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 16) {
      const int slab = feature / kSlabColumns, within = feature % kSlabColumns * 2;
      wgmma_shared<T, kKeys>(scores, q.at(slab * sizeof(shared.q[0]) + within),
                             k.at(slab * sizeof(shared.k[0][0]) + within), feature > 0);
    }
    wgmma_commit();
  };
  const auto start_output = [&](unsigned step) {
    constexpr int kColumns = kHeadSize == 64 ? 64 : 128, kSlabBytes = sizeof(shared.v[0][0]);
    const SlabDescriptor v(shared.v[step % kStages], kSlabBytes);
    shared.v_ring.full[step % kStages].wait(step / kStages);
    pin(out), pin(weights);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
#pragma unroll
      for (int feature = 0; feature < kHeadSize; feature += kColumns) {
        wgmma_registers<T, kColumns>(out + feature / 2, weights + key / 4,
                                     v.at(feature / kSlabColumns * kSlabBytes + key * kSlabRowBytes));
      }
    }
    wgmma_commit();
  };
  const auto release = [&](TransactionBarrier& empty) {
    if (threadIdx.x % kWarpSize == 0) empty.arrive();
  };
  // Warpgroups take turns to start their products, so that one's softmax meets another's tensor-core time.
  const auto take_turn = [&] { barrier_sync(1 + consumer, 2 * kWarpgroupSize); };
  const auto pass_turn = [&] { barrier_arrive(1 + (consumer + 1) % kConsumers, 2 * kWarpgroupSize); };
  if (consumer == kConsumers - 1) pass_turn();

  unsigned tiles_done = 0, use = 0;
  for_each_tile<Shape>(p, tiles, [&](const auto& tile, const auto& blocks) {
    const float* bias = BiasTable<kKeys>::centre(bias_stage<Shape>(p, shared, tiles_done), p);
    Softmax<kKeys, Shape::kListed> softmax{{p, key_mask_row(p, tile.batch), tile.first_query + 16 * warp}, bias};
#pragma unroll
    for (float& element : out) element = 0.f;
    if (blocks.count) {
      const auto release_keys = [&](int step) {
        release(shared.k_ring.empty[use % kStages]);
        if (step + 1 == blocks.count) release(shared.q_empty);
      };
      KeySpan span = blocks.span(0);
      auto key_bits = softmax.load_key_bits(span);
      if (p.bias) shared.bias_ring.full[tiles_done % kStages].wait(tiles_done / kStages);
      shared.q_full.wait(tiles_done);
      shared.k_ring.full[use % kStages].wait(use / kStages);
      start_scores(use);
      wgmma_wait<0>();
      pin(scores);
      release_keys(0);
      softmax.update(scores, span, key_bits);
      to_operand<T>(scores, weights);

      for (int step = 1; step < blocks.count; ++step) {
        ++use;
        span = blocks.span(step), key_bits = softmax.load_key_bits(span);
        shared.k_ring.full[use % kStages].wait(use / kStages);
        take_turn();
        start_scores(use);
        start_output(use - 1);
        pass_turn();
        wgmma_wait<1>();
        pin(scores);
        release_keys(step);
        softmax.update(scores, span, key_bits);
        pin(scores);
        wgmma_wait<0>();
        pin(out), pin(weights);
        release(shared.v_ring.empty[(use - 1) % kStages]);
        softmax.correct(out);
        to_operand<T>(scores, weights);
      }
      start_output(use);
      if (p.bias) shared.bias_ring.empty[tiles_done % kStages].arrive();
      wgmma_wait<0>();
      pin(out), pin(weights);
      release(shared.v_ring.empty[use % kStages]);
      ++use, ++tiles_done;
    }
    softmax.template write<T>(out, tile.batch, tile.head);
  });
  if (consumer == 0) take_turn();  // the last turn that was passed on
}

#endif

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attention_wgmma_kernel(const __grid_constant__ AttentionParams p, const __grid_constant__ TensorMaps maps,
                           unsigned tiles) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  constexpr int kBiasThreads = kWarpgroupSize - kWarpSize;
  extern __shared__ char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  if (threadIdx.x == 0) {
    constexpr int kConsumerWarps = Shape::kConsumers * kWarpgroupSize / kWarpSize;
    shared.q_full.init(1), shared.q_empty.init(kConsumerWarps);
    for (int stage = 0; stage < Shape::kStages; ++stage) {
      for (auto* ring : {&shared.k_ring, &shared.v_ring})
        ring->full[stage].init(1), ring->empty[stage].init(kConsumerWarps);
      shared.bias_ring.full[stage].init(kBiasThreads), shared.bias_ring.empty[stage].init(kConsumerWarps * kWarpSize);
    }
    fence_barrier_init();
  }
  __syncthreads();

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);  // tells the compiler that it is uniform
  if (warpgroup == 0) {
    give_up_registers<Shape::kProducerRegisters>();
    if (threadIdx.x == 0) produce<Shape>(p, maps, shared, tiles);
    if (!Shape::kListed && threadIdx.x >= kWarpSize && p.bias)
      produce_bias<Shape>(p, shared, tiles, threadIdx.x - kWarpSize, kBiasThreads);
  } else {
    claim_registers<Shape::kConsumerRegisters>();
    consume<T, Shape>(p, shared, tiles, warpgroup - 1);
  }
#else
  __trap();
#endif
}

// The driver's function is fetched through the runtime, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 tensor_map_encoder() {
  static void* const function = [] {
    void* found = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, cudaEnableDefault);
#endif
    return found;
  }();
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

bool describe(CUtensorMap& map, const AttentionParams& p, const HeadArray& array, int heads, int length, int box_rows) {
  const auto bytes = [](int64_t stride) { return cuuint64_t(std::max<int64_t>(2 * stride, 16)); };  // 0 on an axis of 1
  const cuuint64_t sizes[] = {cuuint64_t(p.head_size), cuuint64_t(length), cuuint64_t(heads), cuuint64_t(p.batch)};
  const cuuint64_t strides[] = {bytes(array.token_stride), bytes(array.head_stride), bytes(array.batch_stride)};
  const cuuint32_t box[] = {kSlabColumns, cuuint32_t(box_rows), 1, 1}, steps[] = {1, 1, 1, 1};
  const auto encode = tensor_map_encoder();
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, array.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <class T, class Shape>
cudaError_t launch(const AttentionParams& p, cudaStream_t stream) {
  TensorMaps maps;
  if (!describe(maps.q, p, p.q, p.heads, p.queries, Shape::kQueries) ||
      !describe(maps.k, p, p.k, p.kv_heads, p.keys, Shape::kKeysInBox) ||
      !describe(maps.v, p, p.v, p.kv_heads, p.keys, Shape::kKeysInBox)) {
    return cudaErrorInvalidValue;
  }
  const int bytes =
      kSlabAlignment + sizeof(typename Shape::Shared) + Shape::kStages * BiasTable<Shape::kKeys>::bytes(p);
  const unsigned tiles = QueryTile<Shape::kQueries>::count(p);
  // Fixed shares cannot even out lists, or causal tiles over several sections. The hardware's own queue does.
  const bool even = !Shape::kListed && (!p.causal || p.section_heads == int64_t(p.heads) * p.batch);
  return launch_with_shared(attention_wgmma_kernel<T, Shape>,
                            even ? std::min<unsigned>(tiles, multiprocessor_count()) : tiles, Shape::kThreads, bytes,
                            stream, p, maps, tiles);
}

}  // namespace

cudaError_t attention_wgmma(const AttentionParams& p, cudaStream_t stream) {
  // The encoder needs a context, which a thread that has made no CUDA call yet lacks.
  int device = 0;
  cudaGetDevice(&device);
  cudaSetDevice(device);
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    using T = typename decltype(tag)::type;
    constexpr int kHeadSize = decltype(head_size)::value;
    return p.lists.data ? launch<T, Tiling<kHeadSize, true>>(p, stream)
                        : launch<T, Tiling<kHeadSize, false>>(p, stream);
  });
}

}  // namespace fastpatch
