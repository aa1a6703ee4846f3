// A few rows times the experts that they chose. Warps stream the weights, and no launch sorts the pairs first.
#include "kernels/linear/experts_readers.cuh"

namespace fastpatch {
namespace {

constexpr int kMostWarps = 16;              // in a block
constexpr int kJobPairs = 8;                // the columns of one mma
constexpr int kPrefetchedBytes = 4 << 20;   // of the next product's experts
constexpr int kMostSharedBytes = 96 << 10;  // with the static 3 KB, what GPUs of compute capability 8.6 and 12.0 have

// A job is up to eight pairs that chose one expert, and so share its reading. Says whether `pair` is the first of one.
__device__ bool leads_job(const int* chosen, int pair) {
  int earlier = 0;
#pragma unroll 1
  for (int first = 0; first < pair; first += kWarpSize) {
    const int other = first + threadIdx.x % kWarpSize;
    earlier += __popc(__ballot_sync(~0u, other < pair && chosen[other] == chosen[pair]));
  }
  return earlier % kJobPairs == 0;
}

// For a whole block, between two barriers. It lists the first pair of every job, in any order.
__device__ void list_leaders(const int* chosen, int pairs, int* leaders, int* count) {
#pragma unroll 1
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
    const int own = chosen[pair];
    int earlier = 0;
#pragma unroll 8
    for (int other = 0; other < pair; ++other) earlier += chosen[other] == own;
    if (earlier % kJobPairs == 0) leaders[atomicAdd(count, 1)] = pair;
  }
}

// Lists the pairs of the job that `leader` leads, and returns their number.
__device__ int list_job(const int* chosen, int pairs, int leader, int* members) {
  const int lane = threadIdx.x % kWarpSize;
  int count = 0;
#pragma unroll 1
  for (int first = leader; first < pairs; first += kWarpSize) {
    const bool joins = first + lane < pairs && chosen[first + lane] == chosen[leader];
    const unsigned joining = __ballot_sync(~0u, joins);
    const int place = count + __popc(joining & ((1u << lane) - 1));
    if (joins && place < kJobPairs) members[place] = first + lane;
    count += __popc(joining);
  }
  __syncwarp();
  return min(count, kJobPairs);
}

__device__ int list_alone(int pair, int* members) {
  if (threadIdx.x % kWarpSize == 0) members[0] = pair;
  __syncwarp();
  return 1;
}

// One warp's share of a job on one tile: every `splits`-th run of inputs.
template <class T, class Reader>
struct WarpProduct {
  static constexpr int kStep = Reader::kStep, kRun = kSteps * kStep, kParts = Reader::kWidth / 16;

  const ExpertParams& p;
  const ExpertTile& tile;
  const int split, splits;
  Reader reader{p.experts, tile};
  float sums[kParts][4];

  // `expert` is -1 where it is out of range.
  __device__ void aim(int expert) {
    reader.aim(p.experts, expert);
    reader.fetch_run(p.experts, split * kRun);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) reader.fetch_weights(p.experts, step, split * kRun + step * kStep);
#pragma unroll
    for (int i = 0; i < 4 * kParts; ++i) sums[i / 4][i % 4] = 0.f;
    if (!p.bias || split || expert < 0) return;
    p.bias.dtype == DType::kFloat32 ? load_biases<float>(expert) : load_biases<T>(expert);
  }

  // Once earlier kernels have ended. `row` of x is -1 where the job has no pair for this lane.
  __device__ void start(int expert, int row) {
    reader.aim_values(static_cast<const T*>(p.x.data) + row * p.experts.inputs,
                      expert < 0 || row < 0 ? 0 : p.experts.inputs);
#pragma unroll
    for (int step = 0; step < Reader::kValueSteps; ++step) reader.fetch_values(step, split * kRun + step * kStep);
  }

  template <class Callback>
  __device__ void multiply(Callback on_last_run) {
#pragma unroll 1
    for (int run = split * kRun, next; run < p.experts.inputs; run = next) {
      if ((next = run + splits * kRun) >= p.experts.inputs) on_last_run();
      reader.unpack_run(p.experts);
      reader.fetch_run(p.experts, next);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int later = step + Reader::kValueSteps;
        reader.multiply(p.experts, step, sums);
        reader.fetch_weights(p.experts, step, next + step * kStep);
        reader.fetch_values(step % Reader::kValueSteps, (later < kSteps ? run : next) + later % kSteps * kStep);
      }
    }
  }

  __device__ void finish() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = reader.output_scale(p.experts, half);
      sums[0][2 * half] *= scale, sums[0][2 * half + 1] *= scale;
    }
  }

 private:
  // The sums start from these, so that nothing is waited for at the end.
  template <class Bias>
  __device__ void load_biases(int expert) {
    const Bias* biases = static_cast<const Bias*>(p.bias.data) + expert * p.experts.outputs;
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      const float bias = biases[max(tile.output(reader.column(i / 2, i % 2)), 0)];
      sums[i / 2][i % 2 * 2] = sums[i / 2][i % 2 * 2 + 1] = bias / Reader::kSumScale;
    }
  }
};

// A team of `splits` warps takes a job on one tile of outputs. A block's teams have one job and a tile each. With a
// sum they have one tile, and take all the jobs in turn.
template <class T, ExpertLayout kLayout, bool kHasSum, class Reader = ExpertReader<T, kLayout>>
__global__ void __launch_bounds__(Reader::kResidentWarps* kWarpSize, 1)
    experts_kernel(const __grid_constant__ ExpertParams p, int rows, int teams, int splits, int prefetched) {
#if __CUDA_ARCH__ >= 800
  constexpr int kWidth = Reader::kWidth;
  extern __shared__ __align__(16) char shared[];
  __shared__ int chosen[kMostExpertPairs], leaders[kMostExpertPairs], leader_count, jobs[kMostWarps][kJobPairs];
  const bool shares = rows > 1;  // a router gives no row the same expert twice
  const int warp = threadIdx.x / kWarpSize, team = warp / splits;
  const ExpertTile tile{p, kWidth, int(kHasSum ? blockIdx.x : blockIdx.x / p.pairs * teams + team)};
  float* floats = reinterpret_cast<float*>(shared + Reader::kTableBytes + teams * splits * Reader::kWarpBytes);
  const Partials partials{floats + (kHasSum ? 0 : team * kJobPairs * splits * kWidth), splits, kWidth};
  const ExpertEpilogue<T, kWidth> epilogue{p, tile, partials};
  WarpProduct<T, Reader> product{p, tile, warp % splits, splits};
  const auto expert_of = [&](int pair) {
    const int64_t expert = __ldcg(p.index + pair);
    return uint64_t(expert) < p.experts.count ? int(expert) : -1;
  };
  const auto prepare = [&] {
    product.reader.prepare(p.experts, Shared{shared_address(shared)});
    if (Reader::kTableBytes) __syncthreads();
  };
  int* members = jobs[warp];
  int job = kHasSum ? team : blockIdx.x % p.pairs, end = kHasSum ? p.pairs : job + 1, count = 0;
  asm volatile("" : "+r"(job));

  if (kHasSum || !shares) prepare();
  if (!p.index_is_old) await_earlier_kernels();
  if (shares) {
    for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) chosen[pair] = expert_of(pair);
    if (threadIdx.x == 0) leader_count = 0;
    __syncthreads();
    if (kHasSum) {
      list_leaders(chosen, p.pairs, leaders, &leader_count);
      __syncthreads();
      end = leader_count;
    } else if (leads_job(chosen, job)) {
      prepare();
    } else {
      return await_earlier_kernels();
    }
  }
#pragma unroll 1
  for (bool has_waited = false; job < end || !has_waited; job += teams, has_waited = true) {
    const bool exists = job < end;
    const int leader = shares && kHasSum && exists ? leaders[job] : job;
    const int expert = !exists ? -1 : shares ? chosen[leader] : expert_of(leader);
    product.aim(expert);
    if (exists) count = shares ? list_job(chosen, p.pairs, leader, members) : list_alone(leader, members);
    const int row = exists && product.reader.g < count ? members[product.reader.g] / p.repeats : -1;
    if (!has_waited) await_earlier_kernels();
    product.start(expert, row);
    if (kHasSum && !has_waited) epilogue.load(rows);
    if (!exists) break;
    product.multiply([&] {
      const bool is_first = threadIdx.x % kWarpSize == 0 && product.split == 0 && tile.output(0) >= 0;
      if (!kHasSum && prefetched && expert >= 0 && is_first) {
        prefetch(p.upcoming + int64_t(expert) * p.upcoming_pitch + tile.number * prefetched, prefetched);
      }
    });
    product.finish();
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      if (const int member = 2 * product.reader.t + i % 2; member < count) {
        partials.at(kHasSum ? members[member] : member, product.split, product.reader.column(i / 4, i / 2 % 2)) =
            product.sums[i / 4][i % 4];
      }
    }
    if (!kHasSum) break;
    __syncwarp();
  }
  __syncthreads();
  kHasSum ? epilogue.add_up(rows) : epilogue.finish(members, count);
#else
  __trap();
#endif
}

// It takes as many warps as lets all blocks be resident.
template <class T, ExpertLayout kLayout, class Reader = ExpertReader<T, kLayout>>
cudaError_t launch(const ExpertParams& p, cudaStream_t stream) {
  const int tiles = ceil_div(p.experts.outputs, Reader::kWidth),
            runs = ceil_div(p.experts.inputs, kSteps * Reader::kStep);
  const int64_t shares = p.sum.weights ? tiles : int64_t(tiles) * p.pairs;
  const int fitting = Reader::kResidentWarps / ceil_div(shares, multiprocessor_count());
  const auto even_splits = [&](int most) { return int(ceil_div(runs, ceil_div(runs, most))); };
  int teams = 1, splits;
  const auto bytes = [&] {
    const int products = p.sum.weights ? p.pairs : teams * kJobPairs;
    return Reader::kTableBytes + teams * splits * Reader::kWarpBytes +
           epilogue_floats(p, Reader::kWidth, splits, products) * sizeof(float);
  };
  if (p.sum.weights) {
    const int most = std::clamp(fitting, 4, kMostWarps);
    teams = ceil_div(p.slots, ceil_div(p.slots, most)), splits = even_splits(most / teams);
    while (bytes() > kMostSharedBytes && splits > 1) teams = most / --splits;
  } else if (kLayout == ExpertLayout::kRows || kLayout == ExpertLayout::kColumns) {
    splits = even_splits(std::clamp(fitting, 4, kMostWarps));
  } else {
    // Unpacking keeps a multiprocessor busy, so each gets one block, if that can hold its share of the tiles.
    const int blocks_of_a_pair = multiprocessor_count() / p.pairs;
    const bool is_one_wave = tiles <= blocks_of_a_pair * kMostWarps;
    teams = is_one_wave ? ceil_div(tiles, blocks_of_a_pair) : kMostWarps / 2;
    splits = is_one_wave ? even_splits(kMostWarps / teams) : 1;
  }
  if (bytes() > kMostSharedBytes) return cudaErrorInvalidValue;
  const int64_t blocks = p.sum.weights ? tiles : ceil_div(tiles, teams) * p.pairs;
  const int prefetched = p.upcoming ? std::min(kPrefetchedBytes / p.pairs, p.upcoming_pitch) / tiles / 128 * 128 : 0;
  const auto kernel = p.sum.weights ? experts_kernel<T, kLayout, true> : experts_kernel<T, kLayout, false>;
  return launch_early_with_shared(kernel, grid_of(blocks), teams * splits * kWarpSize, bytes(), stream, p,
                                  p.pairs / p.slots, teams, splits, prefetched);
}

}  // namespace

cudaError_t expert_products(const ExpertParams& p, cudaStream_t stream) {
  return dispatch_experts(p.x.dtype, p.experts.element, [&](auto tag, auto layout) {
    return launch<typename decltype(tag)::type, decltype(layout)::value>(p, stream);
  });
}

}  // namespace fastpatch
