#include "common/launch.cuh"
#include "common/mma.cuh"
#include "kernels/linear/experts_epilogue.cuh"
#include "kernels/linear/matvec_memory.cuh"

namespace fastpatch {
namespace {

constexpr int kMostWarps = 16, kResidentWarps = 24;  // in a block, and on a multiprocessor as its registers allow
constexpr int kSteps = 4;                            // in flight, each with 64 bytes of 16 rows of the weight
constexpr int kJobPairs = 8;                         // the columns of one mma
constexpr int kPrefetchedBytes = 4 << 20;            // of the next product's experts

__host__ __device__ constexpr int tile_width(bool transposed) { return transposed ? 32 : 16; }
__host__ __device__ constexpr int step_inputs(bool transposed) { return transposed ? 16 : 32; }

// Zeros unless `wanted`.
__device__ Words stream_weights(bool wanted, const void* source) {
  Words bits = {};
  load_weights(bits, wanted, source);
  return bits;
}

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
//
// The weight is mma's first operand, and lane 4g + t loads 16 bytes of its rows g and g + 8. Where those are inputs,
// they are not the eight that mma expects there, but x is permuted alike. Where they are outputs, the warp transposes.
template <class T, bool kTransposed>
struct WarpProduct {
  static constexpr int kStep = step_inputs(kTransposed), kRun = kSteps * kStep;

  const ExpertParams& p;
  const ExpertTile& tile;
  const int split, splits;
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  int offset, second_row;  // of this lane's first row in an expert, and of its second from there
  int lane_end;            // of the inputs; zero for a lane past the last output
  const T *weight, *x;
  int weight_end, x_end;  // likewise; zero for a lane that has nothing to load
  Words weights[kSteps][2];
  Pack<uint32_t, kTransposed ? 2 : 4> values[kSteps];
  float sums[kTransposed ? 2 : 1][4];

  __device__ WarpProduct(const ExpertParams& p, const ExpertTile& tile, int split, int splits)
      : p(p), tile(tile), split(split), splits(splits) {
    const int output = tile.output(kTransposed ? 8 * t : g);
    offset = kTransposed ? g * p.outputs + output : output * p.inputs + 8 * t;
    second_row = kTransposed ? 8 * p.outputs : max(tile.output(g + 8) - output, 0) * p.inputs;
    lane_end = output < 0 ? 0 : p.inputs - (kTransposed ? 0 : 8 * t);
    asm volatile("" : "+r"(offset), "+r"(second_row), "+r"(lane_end));  // or the compiler puts this after the wait
  }

  // The tile's column that sums[i][2 * half] and the next are for.
  __device__ int column(int i, int half) const {
    return kTransposed ? g / 2 * 8 + 4 * i + 2 * half + g % 2 : g + 8 * half;
  }

  // `expert` is -1 where it is out of range.
  __device__ void aim(int expert) {
    weight = static_cast<const T*>(p.weight) + int64_t(expert) * (p.outputs * p.inputs) + offset;
    weight_end = expert < 0 ? 0 : lane_end;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetch_weights(step, split * kRun);
  }

  __device__ void fetch_weights(int step, int run) {
    const int input = run + step * kStep;
    const T* source = weight + (kTransposed ? input * p.outputs : input);
    weights[step][0] = stream_weights(input < weight_end, source);
    weights[step][1] = stream_weights(input + (kTransposed ? 8 : 0) < weight_end, source + second_row);
  }

  __device__ void fetch_values(int step, int run) {
    const int input = run + step * kStep;
    if constexpr (kTransposed) {
      const uint32_t* words = reinterpret_cast<const uint32_t*>(x + input);
      values[step] = {input < x_end ? words[0] : 0, input + 8 < x_end ? words[4] : 0};
    } else {
      values[step] = bit_cast<Words>(load_if<8>(input < x_end, x + input));
    }
  }

  // Once earlier kernels have ended. `row` of x is -1 where the job has no pair for this lane.
  __device__ void start(int expert, int row) {
    x = static_cast<const T*>(p.x.data) + row * p.inputs + (kTransposed ? 2 : 8) * t;
    x_end = expert < 0 || row < 0 ? 0 : p.inputs - (kTransposed ? 0 : 8 * t);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetch_values(step, split * kRun);
#pragma unroll
    for (int i = 0; i < (kTransposed ? 4 : 2); ++i) {
      T bias = 0.f;
      if (p.bias && split == 0 && expert >= 0) {
        bias = static_cast<const T*>(p.bias)[int64_t(expert) * p.outputs + max(tile.output(column(i / 2, i % 2)), 0)];
      }
      sums[i / 2][i % 2 * 2] = sums[i / 2][i % 2 * 2 + 1] = bias;
    }
  }

  template <class Callback>
  __device__ void multiply(Callback on_last_run) {
#pragma unroll 1
    for (int run = split * kRun; run < p.inputs; run += splits * kRun) {
      if (run + splits * kRun >= p.inputs) on_last_run();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Words &low = weights[step][0], &high = weights[step][1];
#pragma unroll
        for (int word = 0; word < 4; word += 2) {
          if constexpr (kTransposed) {
            const uint32_t a[4] = {transpose_matrix(low[word]), transpose_matrix(low[word + 1]),
                                   transpose_matrix(high[word]), transpose_matrix(high[word + 1])};
            mma<T>(sums[word / 2], a, &values[step][0]);
          } else {
            const uint32_t a[4] = {low[word], high[word], low[word + 1], high[word + 1]};
            mma<T>(sums[0], a, &values[step][word]);
          }
        }
        fetch_weights(step, run + splits * kRun);
        fetch_values(step, run + splits * kRun);
      }
    }
  }
};

// A block takes one tile of outputs: for one job, or with a sum for all, which teams of `splits` warps take in turn.
template <class T, bool kTransposed>
__global__ void __launch_bounds__(kResidentWarps* kWarpSize, 1)
    experts_kernel(const __grid_constant__ ExpertParams p, int rows, int teams, int splits, int prefetched) {
#if __CUDA_ARCH__ >= 800
  constexpr int kWidth = tile_width(kTransposed);
  extern __shared__ __align__(16) char shared[];
  __shared__ int chosen[kMostExpertPairs], jobs[kMostWarps][kJobPairs];
  const bool has_sum = bool(p.sum.weights);
  const bool shares = rows > 1;  // a router gives no row the same expert twice
  const ExpertTile tile{p, kWidth, int(has_sum ? blockIdx.x : blockIdx.x / p.pairs)};
  const Partials partials{reinterpret_cast<float*>(shared), splits, kWidth};
  const ExpertEpilogue<T, kWidth> epilogue{p, tile, partials};
  const int warp = threadIdx.x / kWarpSize;
  WarpProduct<T, kTransposed> product(p, tile, warp % splits, splits);
  const auto expert_of = [&](int pair) {
    const int64_t expert = __ldcg(p.index + pair);
    return uint64_t(expert) < p.experts ? int(expert) : -1;
  };
  int* members = jobs[warp];
  int leader = has_sum ? 0 : blockIdx.x % p.pairs, turn = warp / splits, count = 0;
  const int end = has_sum ? p.pairs : leader + 1;
  asm volatile("" : "+r"(leader), "+r"(turn));

  if (!p.index_is_old) await_earlier_kernels();
  if (shares) {
    for (int pair = threadIdx.x; pair < p.pairs; pair += blockDim.x) chosen[pair] = expert_of(pair);
    __syncthreads();
  }
  bool has_waited = false;
#pragma unroll 1
  for (;; ++leader, turn = teams - 1) {
    if (!shares) leader += turn;
    while (shares && leader < end && !(leads_job(chosen, leader) && turn-- == 0)) ++leader;
    const int expert = leader >= end ? -1 : shares ? chosen[leader] : expert_of(leader);
    product.aim(expert);
    if (leader < end) count = shares ? list_job(chosen, p.pairs, leader, members) : list_alone(leader, members);
    const int row = leader < end && product.g < count ? members[product.g] / p.repeats : -1;
    if (!has_waited) await_earlier_kernels();
    product.start(expert, row);
    if (!has_waited) epilogue.load(rows);
    has_waited = true;
    if (leader >= end) break;
    product.multiply([&] {
      if (prefetched && expert >= 0 && threadIdx.x == 0) {
        prefetch(p.upcoming + int64_t(expert) * p.upcoming_pitch + tile.number * prefetched, prefetched);
      }
    });
#pragma unroll
    for (int i = 0; i < (kTransposed ? 8 : 4); ++i) {
      if (const int member = 2 * product.t + i % 2; member < count) {
        partials.at(has_sum ? members[member] : member, product.split, product.column(i / 4, i / 2 % 2)) =
            product.sums[i / 4][i % 4];
      }
    }
    __syncwarp();
  }
  __syncthreads();
  has_sum ? epilogue.add_up(rows) : epilogue.finish(members, count);
#else
  __trap();
#endif
}

}  // namespace

cudaError_t expert_products(const ExpertParams& p, cudaStream_t stream) {
  const int width = tile_width(p.transposed), tiles = ceil_div(p.outputs, width);
  const int runs = ceil_div(p.inputs, kSteps * step_inputs(p.transposed));
  const int64_t blocks = p.sum.weights ? tiles : int64_t(tiles) * p.pairs;
  // As many warps as lets all blocks be resident.
  const int fitting = kResidentWarps / ceil_div(blocks, multiprocessor_count());
  const int most = std::clamp(fitting, 4, kMostWarps);
  const int teams = p.sum.weights ? ceil_div(p.slots, ceil_div(p.slots, most)) : 1;
  const int splits = ceil_div(runs, ceil_div(runs, most / teams));
  const size_t bytes = epilogue_floats(p, width, splits, p.sum.weights ? p.pairs : kJobPairs) * sizeof(float);
  const int prefetched = p.upcoming ? std::min(kPrefetchedBytes / p.pairs, p.upcoming_pitch) / tiles / 128 * 128 : 0;
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return dispatch_value<false, true>(p.transposed, [&](auto transposed) {
      using T = typename decltype(tag)::type;
      return launch_early_with_shared(experts_kernel<T, decltype(transposed)::value>, grid_of(blocks),
                                      teams * splits * kWarpSize, bytes, stream, p, p.pairs / p.slots, teams, splits,
                                      prefetched);
    });
  });
}

}  // namespace fastpatch
