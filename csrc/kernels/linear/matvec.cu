#include "common/group.cuh"
#include "common/mma.cuh"
#include "kernels/linear/matvec_epilogue.cuh"

namespace fastpatch {
namespace {

constexpr int kMinWarps = kMostMatvecRows * kTilePairs / kWarpSize;  // for a thread to each output pair
constexpr int kSteps = 4;  // in flight, each with a load from both weight rows of a pair
constexpr int kStep = 32;  // inputs that four lanes load at once
constexpr int kRun = kSteps * kStep;
constexpr int kMostNormedRows = 2, kMostNormedBytes = 40 * 1024;

using Words = Pack<uint32_t, 4>;

enum class Input { kNormed, kEightRows, kSixteenRows };

// On one multiprocessor, as its registers allow.
constexpr int resident_warps(Input input) { return input == Input::kSixteenRows ? 16 : 24; }

// In elements. Neighbouring rows fall in different banks.
__host__ __device__ constexpr int normed_pitch(int inputs) { return (inputs + 63) / 64 * 64 + 32; }
__host__ __device__ constexpr int normed_bytes(int rows, int inputs) { return (rows + 1) * normed_pitch(inputs) * 2; }

// Zeros unless `wanted`. Evicting weights first leaves activations in L2, which gains 1 to 2% on an H200.
__device__ Words load_weights(bool wanted, const void* source) {
  Words bits = {};
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; .reg .b64 policy; setp.ne.b32 p, %5, 0; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      "@p ld.global.L2::cache_hint.v4.b32 {%0,%1,%2,%3}, [%4], policy; }"
      : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
      : "l"(source), "r"(int(wanted)));
#endif
  return bits;
}

// Leaves the normalised rows in `normed`. The norm's weight is already on its way to the row after them.
template <class T>
__device__ void normalize_rows(const MatvecParams& p, T* normed, float* scratch) {
  const int pitch = normed_pitch(p.inputs), warps = blockDim.x / kWarpSize;
  const auto for_own_packs = [&](auto visit) {
#pragma unroll 2
    for (int input = threadIdx.x * 8; input < p.inputs; input += blockDim.x * 8) visit(input);
  };
  for (int row = 0; row < p.rows; ++row) {
    const T* x = static_cast<const T*>(p.x.data) + row * p.inputs;
    for_own_packs([&](int input) { copy_async(normed + row * pitch + input, x + input, true); });
  }
  wait_for_copies();
  const Group<> warp{kWarpSize};
  for (int row = 0; row < p.rows; ++row) {
    float squares = 0.f;
    for_own_packs([&](int input) {
      const Floats<8> x = widen(load<8>(normed + row * pitch + input));
      add_elements(squares, x * x);
    });
    squares = warp.reduce_in_warp(squares, Sum{});
    if (warp.rank() == 0) scratch[row * warps + warp.tile()] = squares;
  }
  __syncthreads();
  for (int row = 0; row < p.rows; ++row) {
    float squares = 0.f;
#pragma unroll 4
    for (int part = 0; part < warps; ++part) squares += scratch[row * warps + part];
    const float inverse_rms = rsqrtf(__fdividef(squares, p.inputs) + p.norm.eps);
    for_own_packs([&](int input) {
      const Floats<8> x = widen(load<8>(normed + row * pitch + input)) * inverse_rms;
      const Floats<8> scale = widen(load<8>(normed + p.rows * pitch + input)) + p.norm.weight_offset;
      const auto y = narrow<T>(round_to(p.norm.rounds_before_weight ? kDTypeOf<T> : DType::kFloat32, x) * scale);
      store(normed + row * pitch + input, y);
      if (blockIdx.x == 0) store(static_cast<T*>(p.norm.out) + row * p.inputs + input, y);
    });
  }
  __syncthreads();
}

// A block takes tiles of eight output pairs. Lane 4g + t holds eight inputs of pair g's weight rows and of x's row g.
// They are not the eight that mma expects there, but both operands are permuted alike, which leaves the sum the same.
template <class T, Input kInput>
__global__ void __launch_bounds__(resident_warps(kInput) * kWarpSize, 1)
    matvec_kernel(const __grid_constant__ MatvecParams p, int tiles) {
#if __CUDA_ARCH__ >= 800
  constexpr bool kNormed = kInput == Input::kNormed;
  constexpr int kHalves = kInput == Input::kSixteenRows ? 2 : 1;
  extern __shared__ __align__(16) char shared[];
  T* normed = reinterpret_cast<T*>(shared);
  // Two turns of [warps, rows, kTilePairs], so that one barrier a tile is enough.
  Floats<2>* partials = reinterpret_cast<Floats<2>*>(shared + (kNormed ? normed_bytes(p.rows, p.inputs) : 0));
  const int warp = threadIdx.x / kWarpSize, warps = blockDim.x / kWarpSize, span = warps * kRun;
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4, own = warp * kRun + 8 * t;
  const int finishers = p.rows * kTilePairs;

  const T* weight_rows[2];
  const auto aim_at = [&](int tile) {
    const OutputPair pair(p, tile, g);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const MatvecLayer& layer = p.layers[pair.layers[side]];
      const int output = min(pair.outputs[side], layer.outputs - 1);
      weight_rows[side] = static_cast<const T*>(layer.weight) + int64_t(output) * p.inputs;
    }
  };
  Words weights[kSteps][2], values[kSteps][kHalves];
  const auto fetch_weights = [&](int step, int first) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      weights[step][side] = load_weights(first < p.inputs - step * kStep, weight_rows[side] + first + step * kStep);
    }
  };
  const auto fetch_values = [&](int step, int first) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const bool exists = g + 8 * half < p.rows && first < p.inputs - step * kStep;
      const T* row =
          kNormed ? normed + g * normed_pitch(p.inputs) : static_cast<const T*>(p.x.data) + (g + 8 * half) * p.inputs;
      const T* source = row + first + step * kStep;
      values[step][half] = bit_cast<Words>(!kNormed ? load_if<8>(exists, source)
                                           : exists ? load<8>(source)
                                                    : Pack<T, 8>{});
    }
  };

  aim_at(blockIdx.x);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) fetch_weights(step, own);
  if constexpr (kNormed) {
    for (int input = threadIdx.x * 8; input < p.inputs; input += blockDim.x * 8) {
      copy_async(normed + p.rows * normed_pitch(p.inputs) + input, static_cast<const T*>(p.norm.weight) + input, true);
    }
  }
  await_earlier_kernels();
  if constexpr (kNormed) {
    normalize_rows(p, normed, reinterpret_cast<float*>(partials));
  } else {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetch_values(step, own);
  }

  for (int tile = blockIdx.x, turn = 0; tile < tiles; tile += gridDim.x, turn ^= 1) {
    PairEpilogue<T> epilogue;
    if (threadIdx.x < finishers) epilogue.load(p, {p, tile, int(threadIdx.x % kTilePairs)}, threadIdx.x / kTilePairs);
    float sums[2][4] = {};
#pragma unroll 1
    for (int start = 0; start < p.inputs; start += span) {
      int next = start + span + own;
      if (start + span >= p.inputs && tile + gridDim.x < tiles) next = own, aim_at(tile + gridDim.x);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if constexpr (kNormed) fetch_values(step, start + own);
#pragma unroll
        for (int word = 0; word < 4; word += 2) {
          const Words &low = values[step][0], high = kHalves == 2 ? values[step][kHalves - 1] : Words{};
          const uint32_t a[4] = {low[word], high[word], low[word + 1], high[word + 1]};
          mma<T>(sums[0], a, &weights[step][0][word]);
          mma<T>(sums[1], a, &weights[step][1][word]);
        }
        fetch_weights(step, next);
        if constexpr (!kNormed) fetch_values(step, next);
      }
    }

    Floats<2>* parts = partials + turn * warps * finishers;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int row = g + i / 2 * 8;
      if (row < p.rows) parts[warp * finishers + row * kTilePairs + 2 * t + i % 2] = {sums[0][i], sums[1][i]};
    }
    __syncthreads();
    if (threadIdx.x < finishers) {
      Floats<2> total = {};
#pragma unroll 4
      for (int part = 0; part < warps; ++part) total = total + parts[part * finishers + threadIdx.x];
      epilogue.finish(p, {p, tile, int(threadIdx.x % kTilePairs)}, threadIdx.x / kTilePairs, total);
    }
  }
#else
  __trap();
#endif
}

// The warps of a block share the inputs. Blocks are as large as lets them all be resident, but for those with many
// tiles each, where two to a multiprocessor cover each other's epilogues.
int warps_for(int tiles, int inputs, Input input) {
  const int64_t each = ceil_div(tiles, multiprocessor_count());
  const int most = resident_warps(input) / (each <= 3 ? each : input == Input::kEightRows ? 3 : 2);
  return std::max<int>(ceil_div(inputs, kRun * ceil_div(inputs, kRun * most)), kMinWarps);
}

}  // namespace

bool matvec_takes_norm(int rows, int inputs) {
  return rows <= kMostNormedRows && inputs < kMostNormedBytes && normed_bytes(rows, inputs) <= kMostNormedBytes;
}

cudaError_t matvec(MatvecParams p, cudaStream_t stream) {
  int tiles = 0;
  const bool gated = p.epilogue == Epilogue::kGate;
  for (MatvecLayer& layer : p.layers) {
    layer.first_tile = tiles;
    if (!gated || &layer == p.layers) tiles += ceil_div(layer.outputs, gated ? kTilePairs : 2 * kTilePairs);
  }
  const Input input = p.norm.weight ? Input::kNormed : p.rows <= 8 ? Input::kEightRows : Input::kSixteenRows;
  const int warps = warps_for(tiles, p.inputs, input);
  const int resident = multiprocessor_count() * (resident_warps(input) / warps);
  const int blocks = ceil_div(tiles, ceil_div(tiles, resident));
  const int bytes = (p.norm.weight ? normed_bytes(p.rows, p.inputs) : 0) + 2 * warps * p.rows * kTilePairs * 8;
  return dispatch_half(p.x.dtype, [&](auto tag) {
    return dispatch_value<Input::kNormed, Input::kEightRows, Input::kSixteenRows>(input, [&](auto kind) {
      return launch_early_with_shared(matvec_kernel<typename decltype(tag)::type, decltype(kind)::value>, blocks,
                                      warps * kWarpSize, bytes, stream, p, tiles);
    });
  });
}

}  // namespace fastpatch
