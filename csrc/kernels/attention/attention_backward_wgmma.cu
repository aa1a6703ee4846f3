// Attention's gradients on Hopper. As in the portable kernels, the weights are computed once for a tile of queries and
// once more for a tile of keys, so that each gradient is summed in one place and has the same bits on every run.
//
// A tile of keys works on the transposed scores, with a transposed mask, and so runs almost the same code as one of
// queries. Both kinds are jobs of one kernel, whose blocks take them from a counter. A tile of keys walks all the heads
// of its group.
#include "kernels/attention/attention_backward_feed.cuh"
#include "kernels/attention/attention_dropout.cuh"

namespace fastpatch {
namespace {

constexpr int kStatisticsThreads = kTextTile / 16 * kWarpSize, kTransposeThreads = 512;

// The queries of a text that see one of its keys.
[[maybe_unused]] __device__ KeyRange queries_that_see(const KeyRange* ranges, int start, int length, int key) {
  KeyRange found = {start, start};
  for (int step = 1 << 31 - __clz(length); step; step /= 2) {
    if (found.first + step <= start + length && ranges[found.first + step - 1].end <= key) found.first += step;
    if (found.end + step <= start + length && ranges[found.end + step - 1].first <= key) found.end += step;
  }
  return found;
}

template <class T, int kHeadSize, class Walk>
__global__ void __launch_bounds__(kStatisticsThreads)
    attention_statistics_kernel(const __grid_constant__ AttentionBackwardParams p) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  await_earlier_kernels();
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.tile_counter = 0;
  const typename Walk::template Tile<kTextTile> tile(p, blockIdx.x);
  const typename Walk::template Filter<kTextTile> filter(p, tile, threadIdx.x / kWarpSize);
  find_statistics<T, kHeadSize>(p, filter, tile.batch, tile.head,
                                statistics_row<Walk, kTextTile>(p, tile.batch, tile.head));
  if constexpr (Walk::kTexts) {
    const int key = tile.first_query + threadIdx.x;
    if (tile.head || threadIdx.x >= kTextTile || key >= tile.length) return;
    static_cast<KeyRange*>(p.transposed)[tile.batch + key] =
        queries_that_see(p.texts.ranges, tile.batch, tile.length, tile.batch + key);
  }
#else
  __trap();
#endif
}

// Bit i of lane j becomes bit j of lane i.
__device__ uint32_t transpose_bits(uint32_t word) {
#pragma unroll
  for (uint32_t step = 16, low = 0xffff; step; step /= 2, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(~0u, word, step);
    word = threadIdx.x & step ? word & ~low | other >> step & low : word & low | other << step & ~low;
  }
  return word;
}

// Makes a packed mask with a row for each key. A block takes 128 keys, and a warp 128 queries at a time.
__global__ void __launch_bounds__(kTransposeThreads)
    transpose_mask_kernel(const __grid_constant__ AttentionBackwardParams p) {
  __shared__ int ranges[2][2];
  const int row_words = mask_row_words(p.keys), transposed_row_words = mask_row_words(p.queries);
  const int batch = blockIdx.x / (row_words / 4), chunk = blockIdx.x % (row_words / 4), lane = threadIdx.x % kWarpSize;
  const int place = lane / 2 * 8 + lane % 2;  // among 128 tokens, of the one that this lane's bit of word 0 stands for
  uint32_t* target = static_cast<uint32_t*>(p.transposed) + batch * mask_words(p.keys, p.queries);
  if (threadIdx.x < 2) ranges[threadIdx.x][0] = p.queries, ranges[threadIdx.x][1] = 0;
  __syncthreads();
  await_earlier_kernels();

  for (int first = threadIdx.x / kWarpSize * 128; first < p.queries; first += kTransposeThreads / kWarpSize * 128) {
    Pack<uint32_t, 4> rows[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int64_t query = first + place + 2 * i;
      rows[i] = load_if<4>(query < p.queries, mask_bits(p, batch) + query * row_words + chunk * 4);
    }
    uint32_t any = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      Pack<uint32_t, 4> column;
#pragma unroll
      for (int i = 0; i < 4; ++i) any |= column[i] = transpose_bits(rows[i][word]);
      if (const int64_t key = chunk * 128 + place + 2 * word; key < p.keys)
        store(target + mask_header_words(p.keys) + key * transposed_row_words + first / 32, column);
    }
    if (!any) continue;
    atomicMin(&ranges[lane / 16][0], first + (any & 0xffff ? 0 : 64));
    atomicMax(&ranges[lane / 16][1], first + (any >> 16 ? 128 : 64));
  }
  __syncthreads();
  if (threadIdx.x < 4) target[4 * chunk + threadIdx.x] = ranges[threadIdx.x / 2][threadIdx.x % 2];
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// d[64 x 64] (+)= a[64 x 16] b^T, with a in registers and b[64 x 16] in shared memory.
template <class T>
__device__ void wgmma_dot_products(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  // clang-format off
#define FASTPATCH_DOTS(type) asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;\n" FASTPATCH_N64(type) \
    "{%32,%33,%34,%35}, %36, p, 1, 1, 0; }" : FASTPATCH_BIND32(d, 0) \
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)))
  FASTPATCH_FOR_TYPE(T, FASTPATCH_DOTS)
#undef FASTPATCH_DOTS
  // clang-format on
}

// Which of a step's tokens one warp's 16 own tokens meet.
struct StepFilter {
  KeyRange ranges[2];     // of this thread's rows
  const uint32_t* mask;   // this lane's first word, in its first row
  int second_row_offset;  // in words

  __device__ StepFilter(const AttentionParams& p, const Sides& sides, const BackwardJob& job, int first) {
    const Side& side = sides.of[job.side];
    const int row = first + lane_row(), columns = sides.of[1 - job.side].tokens;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ranges[half] = range_of(p, side, job, row + 8 * half);
      if (p.mask && !side.mask && !(bits_from(mask_bits(p, job.batch), min(row + 8 * half, p.keys - 1)) & 1))
        ranges[half] = {};
    }
    const int upper = min(row, side.mask_rows - 1), lower = min(row + 8, side.mask_rows - 1);
    second_row_offset = (lower - upper) * mask_row_words(columns);
    mask = side.mask ? side.mask + job.batch * mask_words(side.mask_rows, columns) + mask_header_words(side.mask_rows) +
                           int64_t(upper) * mask_row_words(columns) + threadIdx.x % 4
                     : nullptr;
  }

  // Apart from hide(), so that the load can be in flight beside the product.
  __device__ Pack<uint32_t, 2> load_bits(unsigned first) const {
    if (!mask) return {~0u, ~0u};
    return {mask[first / 128 * 4], mask[first / 128 * 4 + second_row_offset]};
  }

  __device__ void hide(float (&scores)[kStep / 2], int first, Pack<uint32_t, 2> bits) const {
    const unsigned shift = unsigned(first) % 128 / 4;
    const bool is_cut =
        max(ranges[0].first, ranges[1].first) > first || min(ranges[0].end, ranges[1].end) < first + kStep;
    if (!__any_sync(~0u, is_cut || ~(bits[0] & bits[1]) >> shift << (32 - kStep / 4))) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      keep_scores(scores, half, bits[half] >> shift & bits_within(ranges[half], first));
  }
};

// One warpgroup's part in a job. `use` counts the stages of walked tokens.
template <class T, class Shape, bool kOwnsKeys>
__device__ void run_job(const AttentionBackwardParams& p, const Sides& sides, typename Shape::Shared& shared,
                        const BackwardJob& job, int consumer, unsigned round, unsigned& use) {
  constexpr int kHeadSize = Shape::kHeadSize, kFeatures = Shape::kFeatures;
  // Shared memory can hardly supply both operands of so narrow a product. The own one stays in registers if it fits.
  constexpr bool kHoldsOwn = kHeadSize <= (kOwnsKeys ? 64 : 128);
  const int warp = threadIdx.x / kWarpSize % 4, lane = threadIdx.x % kWarpSize;
  const int first_row = Shape::kSharesRows ? 0 : 64 * consumer,
            first_feature = Shape::kSharesRows ? kFeatures * consumer : 0;
  const int first_own = job.first + first_row + 16 * warp;
  const StepFilter filter(p, sides, job, first_own);

  QueryStatistics own_statistics;
  if constexpr (!kOwnsKeys) {
    const QueryStatistics* pairs =
        statistics_row(p, job.batch, job.head, job.rounded_start) + (first_own + lane_row()) / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_statistics.log2_sum[half] = pairs[4 * half].log2_sum[lane_row() % 2];
      own_statistics.mean_grad[half] = pairs[4 * half].mean_grad[lane_row() % 2];
    }
  }

  auto& own = shared.own[round % Shape::kOwnStages];
  const auto release_own = [&] {
    __syncwarp();
    if (lane == 0) shared.own_ring.release(round);
  };
  uint32_t held[2][kHeadSize / 16][4];
  shared.own_ring.await(round);
  if constexpr (kHoldsOwn) {
#pragma unroll
    for (int i = 0; i < 2 * kHeadSize / 16; ++i) {
      const int operand = i / (kHeadSize / 16), part = i % (kHeadSize / 16), row = first_row + 16 * warp + lane % 16;
      load_matrices<false>(held[operand][part],
                           own[operand][part / 4] + row * kSlabRowBytes + (part % 4 * 2 + lane / 16 ^ lane % 8) * 16);
    }
    release_own();
  }

  // The scores from the first operand of each side, or the weights' gradients from the second.
  const auto start_dot_products = [&](float (&sums)[kStep / 2], int operand) {
    const SlabDescriptor left(own[operand][0] + first_row * kSlabRowBytes, 16);
    const SlabDescriptor right(shared.walked[use % Shape::kStages][operand], 16);
    wgmma_begin();
#pragma unroll
    for (int feature = 0; feature < kHeadSize; feature += 16) {
      const int slab = feature / kSlabColumns, within = feature % kSlabColumns * 2;
      const uint64_t walked = right.at(slab * kStep * kSlabRowBytes + within);
      if constexpr (kHoldsOwn) {
        wgmma_dot_products<T>(sums, held[operand][feature / 16], walked, feature > 0);
      } else {
        wgmma_shared<T, kStep>(sums, left.at(slab * sizeof(own[0][0]) + within), walked, feature > 0);
      }
    }
    wgmma_commit();
  };
  const auto add_weighted = [&](float (&sums)[kFeatures / 2], const uint32_t (&weights)[kStep / 4], int operand) {
    const SlabDescriptor walked(shared.walked[use % Shape::kStages][operand][first_feature / kSlabColumns],
                                kStep * kSlabRowBytes);
#pragma unroll
    for (int token = 0; token < kStep; token += 16)
      wgmma_registers<T, kFeatures>(sums, weights + token / 4, walked.at(token * kSlabRowBytes));
  };
  const auto skip_steps = [&](int count) {
#pragma unroll 1
    for (; count > 0; --count, ++use) {
      shared.walked_ring.await(use);
      __syncwarp();
      if (lane == 0) shared.walked_ring.release(use);
    }
  };
  const auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };

  float grad[kFeatures / 2] = {}, grad_v[kFeatures / 2] = {};  // the first is that of q or of k
  const int begin = uniform(job.consumer_steps[consumer].x), end = uniform(job.consumer_steps[consumer].y);
#pragma unroll 1
  for (int head = 0; head < uniform(job.walked_heads); ++head) {
    skip_steps(begin - uniform(job.steps.x));
#pragma unroll 1
    for (int step = begin; step < end; ++step, ++use) {
      const auto bits = filter.load_bits(step * kStep);
      const QueryStatistics* columns = shared.statistics[use % Shape::kStages] + lane % 4;
      const auto statistic = [&](float (QueryStatistics::*field)[2], int i) {
        return kOwnsKeys ? (columns[i / 4 * 4].*field)[i % 2] : (own_statistics.*field)[half_of(i)];
      };
      float scores[kStep / 2], grads[kStep / 2];
      shared.walked_ring.await(use);
      start_dot_products(scores, 0);
      start_dot_products(grads, 1);
      wgmma_wait<1>();
      pin(scores);
      filter.hide(scores, step * kStep, bits);
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i)
        scores[i] = fast_exp2(fmaf(scores[i], p.scale * kLog2E, -statistic(&QueryStatistics::log2_sum, i)));
      pin(scores);

      uint32_t score_grads[kStep / 4], weights[kStep / 4];
      const auto find_operands = [&](auto kept_at, float kept_scale) {
        wgmma_wait<0>();  // Before the branch, ptxas would move it above the exponentials.
        pin(grads);
#pragma unroll
        for (int column = 0; column < kStep; column += 16) {
          const Pack<uint32_t, 4> kept = kept_at(step * kStep + column);
          drop(grads + column / 2, kept);
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            const auto score_grad = [&](int i) {
              return scores[i] * fmaf(grads[i], kept_scale, -statistic(&QueryStatistics::mean_grad, i));
            };
            const int i = column / 2 + 2 * word;
            score_grads[i / 2] = narrow_pair<T>(score_grad(i), score_grad(i + 1));
            weights[i / 2] = narrow_pair<T>(scores[i], scores[i + 1]) & kept[word];
          }
        }
      };
      if (p.seed) {
        const Dropout dropout(p, job.batch, kOwnsKeys ? job.first_walked_head + head : job.head);
        find_operands(
            [&](int walked) {
              return dropout.kept<kOwnsKeys>(kOwnsKeys ? walked : first_own, kOwnsKeys ? first_own : walked);
            },
            dropout.scale);
      } else {
        find_operands([](int) { return Pack<uint32_t, 4>{~0u, ~0u, ~0u, ~0u}; }, 1.f);
      }

      const auto pin_operands = [&] {
        pin(grad), pin(score_grads);
        if constexpr (kOwnsKeys) pin(grad_v), pin(weights);
      };
      pin_operands();
      wgmma_begin();
      add_weighted(grad, score_grads, 0);
      if constexpr (kOwnsKeys) add_weighted(grad_v, weights, 1);
      wgmma_commit();
      wgmma_wait<0>();  // The other warpgroup fills the gap: to start the next scores first gains nothing.
      pin_operands();
      if (lane == 0) shared.walked_ring.release(use);
    }
    skip_steps(uniform(job.steps.y) - end);
  }
  if constexpr (!kHoldsOwn) release_own();

  const auto write = [&](const HeadArray& array, const float (&sums)[kFeatures / 2], float factor) {
    const WarpRows<T> rows = {head_start<T>(array, job.batch, job.head) + first_feature, array.token_stride, first_own,
                              job.length, p.head_size - first_feature};
    write_lines(rows, sums, shared.outgoing[4 * consumer + warp], [=](int) { return factor; });
  };
  write(kOwnsKeys ? p.grad_k : p.grad_q, grad, p.scale);
  if constexpr (kOwnsKeys) write(p.grad_v, grad_v, dropout_scale(p.dropped_levels));
}

#endif

template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    attention_backward_wgmma_kernel(const __grid_constant__ AttentionBackwardParams p,
                                    const __grid_constant__ Sides sides) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  extern __shared__ char memory[];
  auto& shared = *reinterpret_cast<typename Shape::Shared*>(memory + -shared_address(memory) % kSlabAlignment);
  if (threadIdx.x == 0) {
    constexpr int kWarps = Shape::kConsumerWarps;
    shared.job_ring.init(1, kWarps * kWarpSize), shared.own_ring.init(1, kWarps), shared.walked_ring.init(1, kWarps);
    fence_shared_writes();
  }
  __syncthreads();
  await_earlier_kernels();

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / kWarpgroupSize, 0);  // tells the compiler that it is uniform
  if (warpgroup == 0) {
    give_up_registers<40>();
    if (threadIdx.x == 0) plan_and_feed<Shape>(p, sides, shared);
  } else {
    claim_registers<232>();
    for (unsigned round = 0, use = 0;; ++round) {
      shared.job_ring.await(round);
      const BackwardJob& job = shared.jobs[round % Shape::kJobStages];
      const int side = __shfl_sync(~0u, job.side, 0);
      if (side == kNoSide) break;
      if (side == kKeySide) {
        run_job<T, Shape, true>(p, sides, shared, job, warpgroup - 1, round, use);
      } else {
        run_job<T, Shape, false>(p, sides, shared, job, warpgroup - 1, round, use);
      }
      shared.job_ring.release(round);
    }
  }
#else
  __trap();
#endif
}

// The jobs of each head keep `walked_bytes` of the other side in L2.
template <class Shape>
void count_jobs(Side& side, const AttentionParams& p, int64_t walked_bytes) {
  const int64_t slabs = int64_t(side.heads) * p.batch;
  const int64_t cached = std::max<int64_t>(device_attribute(cudaDevAttrL2CacheSize) / 2 / walked_bytes, 1);
  side.tiles = p.texts.count ? p.texts.count * (kTextTile / Shape::kOwn) : ceil_div(side.tokens, Shape::kOwn);
  side.jobs = grid_of(side.tiles * slabs);
  side.section_heads = p.texts.count ? slabs : ceil_div(slabs, ceil_div(slabs, cached));
}

template <class T, class Shape>
cudaError_t launch(const AttentionBackwardParams& p, cudaStream_t stream) {
  Sides sides = {};
  Side &queries = sides.of[kQuerySide], &keys = sides.of[kKeySide];
  if (!describe_tokens(queries.maps[0], p.q, p, p.heads, p.queries, kStep) ||
      !describe_tokens(queries.maps[1], p.grad_out, p, p.heads, p.queries, kStep) ||
      !describe_tokens(keys.maps[0], p.k, p, p.kv_heads, p.keys, kStep) ||
      !describe_tokens(keys.maps[1], p.v, p, p.kv_heads, p.keys, kStep)) {
    return cudaErrorInvalidValue;
  }
  queries.tokens = p.queries, queries.heads = p.heads, keys.tokens = p.keys, keys.heads = p.grad_kv_heads;
  queries.ranges = p.texts.ranges, queries.mask = p.mask, queries.mask_rows = p.mask_rows;
  const int64_t token_bytes = 2 * p.head_size * sizeof(T);
  count_jobs<Shape>(queries, p, ceil_div(token_bytes * p.keys * p.kv_heads, p.heads));
  count_jobs<Shape>(keys, p, token_bytes * p.queries * (p.heads / keys.heads));

  cudaError_t status;
  if (p.texts.count) {
    keys.ranges = static_cast<KeyRange*>(p.transposed);
    status = launch_early(attention_statistics_kernel<T, Shape::kHeadSize, TextWalk>, TextTile<kTextTile>::count(p),
                          kStatisticsThreads, stream, p);
  } else {
    status = launch_early(attention_statistics_kernel<T, Shape::kHeadSize, DenseWalk>, QueryTile<kTextTile>::count(p),
                          kStatisticsThreads, stream, p);
  }
  if (status == cudaSuccess && p.mask && p.mask_rows > 1) {
    keys.mask = static_cast<uint32_t*>(p.transposed), keys.mask_rows = p.keys;
    status =
        launch_early(transpose_mask_kernel, grid_of(p.batch * ceil_div(p.keys, 128)), kTransposeThreads, stream, p);
  }
  if (status != cudaSuccess) return status;
  const unsigned blocks = std::min<unsigned>(keys.jobs + queries.jobs, multiprocessor_count());
  return launch_early_with_shared(attention_backward_wgmma_kernel<T, Shape>, blocks, Shape::kThreads,
                                  kSlabAlignment + sizeof(typename Shape::Shared), stream, p, sides);
}

}  // namespace

cudaError_t attention_backward_wgmma(AttentionBackwardParams p, cudaStream_t stream) {
  require_context();
  p.section_heads = p.heads;  // Neighbouring blocks then find the statistics of neighbouring memory.
  return dispatch_attention(p, [&](auto tag, auto head_size) {
    return launch<typename decltype(tag)::type, BackwardTiling<decltype(head_size)::value>>(p, stream);
  });
}

}  // namespace fastpatch
