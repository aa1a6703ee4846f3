// The main loop of a product of tens or hundreds of rows with a weight that is dequantised in registers.
//
// The weights are the tensor cores' first operand, sixteen outputs to a warp, and the rows of x are the second. Both
// pass through stages of shared memory, and each warp copies its own weights there. Hopper's warpgroup products and
// every other GPU's mma take the same fragments and leave the same sums, so they differ only in multiply().
#pragma once

#include "common/hopper.cuh"
#include "kernels/linear/dequantize.cuh"

namespace fastpatch {

constexpr int kWarpOutputs = 16, kStepInputs = 32;
constexpr int kPortableSharedBytes = 99 * 1024, kHopperSharedBytes = 227 * 1024;

// Copies 16 bytes, or writes zeros without reading. L2 fetches the whole line.
inline __device__ void copy_to_stage(Shared target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target.address), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

inline __device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// For one lane of a whole warp, on Hopper. Unlike with a lane's number, the compiler knows that the others go on
// together.
inline __device__ bool is_elected() {
  int is_chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_chosen));
  return is_chosen;
}

// Keeps a value in a register. The compiler would compute it again in every turn of a loop. For a whole warp.
inline __device__ uint32_t kept(uint32_t value) { return from_lane(value, threadIdx.x % kWarpSize); }

template <class T>
__device__ const T* kept(const T* pointer) {
  const uint2 halves = bit_cast<uint2>(pointer);
  return bit_cast<const T*>(uint2{kept(halves.x), kept(halves.y)});
}

// A step's weights as the tensor cores take them: two fragments of 16 outputs by 16 inputs.
struct StepFragments {
  uint32_t words[2][4];
};

// Reads a warp's outputs from [outputs, inputs] with 4, 8 or 16 bits to a weight. Lane 4g + t serves the two outputs
// of pair g, its `sides`. It also holds their scales for one of every four granules, which have 32 or 64 inputs.
template <class X, int kBits>
struct TileReader {
  using T = X;
  using Table = ByteTable<T, kBits>;
  static constexpr bool kIsPacked = kBits < 16;
  static constexpr int kDepth = kBits == 4 ? 128 : 64;  // the inputs of a stage
  static constexpr int kRowBytes = kDepth * kBits / 8, kWarpBytes = kWarpOutputs * kRowBytes;
  static constexpr int kTableBytes = kIsPacked ? Table::kBytes : 0;

  Table table;
  // `kind` may be pointed at a weight of the same kind whose place the compiler knows, which is quicker to branch on.
  const PackedWeight *weight, *kind;
  const char* rows[2];
  LaneScales<T, kBits, 1> scales;
  uint32_t held[2][1], scalings[2];
  uint32_t copy_place, load_place, selector;
  int inputs, granule_shift, granule;

  __device__ void prepare(const Element& element, Shared shared, int threads) {
    const int lane = threadIdx.x % kWarpSize;
    copy_place = kept(place(pair(), quad_lane()));
    load_place = kept(kIsPacked ? place(pair(), 0) + (kBits == 8 ? lane % 4 / 2 * 4 : 0) : place(lane % 16, lane / 16));
    selector = kept(Table::selector(kBits == 4 ? quad_lane() : quad_lane() % 2 * 2));
    if constexpr (kIsPacked) table.fill(element, shared, threads);
  }

  // Rows have `depth` inputs, and lie `row_bytes` apart. The weight must outlive the product.
  __device__ void aim(const PackedWeight& w, unsigned first_side, unsigned second_side, int depth, unsigned row_bytes) {
    weight = kind = &w, inputs = depth, granule_shift = w.has_wide_blocks() ? 6 : 5;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const unsigned output = side ? second_side : first_side;
      rows[side] = kept(static_cast<const char*>(w.data) + uint64_t(output) * row_bytes + quad_lane() * 16);
      if constexpr (kIsPacked) scales.rows[side].aim(w, output);
    }
  }

  // Asks L2 for two lines of each row from this input on. That is safe while an earlier kernel still writes them.
  __device__ void prefetch(int input) const {
    const int offset = input / 8 * kBits + quad_lane() * 128;
    if (quad_lane() >= 2 || offset >= inputs / 8 * kBits) return;
    prefetch_line(rows[0] + offset - quad_lane() * 16), prefetch_line(rows[1] + offset - quad_lane() * 16);
  }

  __device__ void prefetch_scales(int input) const {
    if constexpr (kIsPacked) scales.rows[0].prefetch(*weight, input), scales.rows[1].prefetch(*weight, input);
  }

  __device__ void begin(int input) {
    if constexpr (kIsPacked) granule = 0, fetch_scales(input);
  }

  // `own` is the warp's part of a stage. The chunks of a row differ from its first in an XOR.
  __device__ void copy(Shared own, int input) const {
#pragma unroll
    for (int chunk = 0; chunk < kRowBytes / 16; chunk += 4) {
      const bool exists = input + (chunk + quad_lane()) * (128 / kBits) < inputs;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const char* source = rows[side] + unsigned(input) / 8 * kBits + chunk * 16;
        copy_to_stage(own + (copy_place ^ chunk * 16) + side * 8 * kRowBytes, source, exists);
      }
    }
  }

  // A step's stored bits, which decode() takes.
  __device__ StepFragments load(Shared own, int step) const {
    StepFragments raw;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (kBits == 4) {  // each lane needs a byte of every word
        const Words words = (own + (load_place ^ step * 16) + i * 8 * kRowBytes).template read<4, uint32_t>();
#pragma unroll
        for (int j = 0; j < 4; ++j) raw.words[j / 2][j % 2 * 2 + i] = words[j];
      } else if constexpr (kBits == 8) {
        const Shared first = own + (load_place ^ (2 * step + i) * 16);
#pragma unroll
        for (int j = 0; j < 4; ++j) raw.words[i][j] = (first + j % 2 * 8 * kRowBytes + j / 2 * 8).as<uint32_t>();
      } else {
        load_matrices<false>(raw.words[i], &(own + (load_place ^ (4 * step + 2 * i) * 16)).template as<char>());
      }
    }
    return raw;
  }

  // For each step in turn. `input` is the step's first.
  __device__ void decode(StepFragments& fragments, StepFragments raw, int step, int input) {
    if constexpr (kIsPacked) {
      if (step % 2 == 0 && granule % 4 == 0) {
        scales.unpack(held, *kind, weight_of(), [&](int) { return NestedCode::of(*weight); });
        fetch_scales(input + (4 << granule_shift));
      }
      if (step % 2 == 0 || granule_shift == 5) {
#pragma unroll
        for (int side = 0; side < 2; ++side) scalings[side] = __shfl_sync(~0u, held[side][0], granule, 4);
        ++granule;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments.words[i / 4][i % 4] =
            scaled_pair<T>(table.selected_pair(raw.words[i / 4][i % 4], selector), scalings[i % 2]);
      }
    } else {
      fragments = raw;
    }
  }

  // What this side's sums must still be multiplied by.
  __device__ float output_scale(int side) const { return kIsPacked ? scales.rows[side].output_scale(*weight) : 1.f; }

 private:
  static __device__ int quad_lane() { return threadIdx.x % 4; }
  static __device__ int pair() { return threadIdx.x % kWarpSize / 4; }

  // Of a row's 16 bytes with this number. The same chunks of eight rows lie in different banks.
  static __device__ int place(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8)) * 16;
  }

  // Past the row's end it repeats the last scale, where x is zero.
  __device__ void fetch_scales(int input) {
    scales.fetch(*kind, weight_of(), [&](int) { return min(input + (quad_lane() << granule_shift), inputs - 1); });
  }

  __device__ auto weight_of() const {
    return [this](int) -> const PackedWeight& { return *weight; };
  }
};

// d[64 x kRows] += a[64 x 16] b^T, with a in registers and b[kRows x 16] in a slab.
template <class T, int kRows>
__device__ void wgmma_on_rows(float* d, const uint32_t* a, uint64_t b) {
  // clang-format off
#define FASTPATCH_OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
#define FASTPATCH_16(type) asm volatile("wgmma.mma_async.sync.aligned.m64n16" type " {%0,%1,%2,%3,%4,%5,%6,%7}, " \
    "{%8,%9,%10,%11}, %12, 1, 1, 1, 0;" : FASTPATCH_BIND4(d, 0), FASTPATCH_BIND4(d, 4) : FASTPATCH_OPERANDS)
#define FASTPATCH_32(type) asm volatile("wgmma.mma_async.sync.aligned.m64n32" type " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9," \
    "%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, 1, 1, 1, 0;" : FASTPATCH_BIND16(d, 0) : FASTPATCH_OPERANDS)
#define FASTPATCH_64(type) asm volatile(FASTPATCH_N64(type) "{%32,%33,%34,%35}, %36, 1, 1, 1, 0;" \
    : FASTPATCH_BIND32(d, 0) : FASTPATCH_OPERANDS)
#define FASTPATCH_128(type) asm volatile(FASTPATCH_N128(type) "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;" \
    : FASTPATCH_BIND32(d, 0), FASTPATCH_BIND32(d, 32) : FASTPATCH_OPERANDS)
  if constexpr (kRows == 16) { FASTPATCH_FOR_TYPE(T, FASTPATCH_16) }
  else if constexpr (kRows == 32) { FASTPATCH_FOR_TYPE(T, FASTPATCH_32) }
  else if constexpr (kRows == 64) { FASTPATCH_FOR_TYPE(T, FASTPATCH_64) }
  else { FASTPATCH_FOR_TYPE(T, FASTPATCH_128) }
#undef FASTPATCH_OPERANDS
#undef FASTPATCH_16
#undef FASTPATCH_32
#undef FASTPATCH_64
#undef FASTPATCH_128
  // clang-format on
}

// Rows of x that Hopper's copy engine brings, in boxes of a tile's height. Warps then never wait for each other.
struct MappedRows {
  const CUtensorMap& map;
  int first_row;
};

// For a whole block of kWarps warps. Without kWgmma it needs no more shared memory than every GPU from 8.0 on has.
template <class WeightReader, int kTileRows, int kTileWarps, bool kWgmma>
class TileProduct {
 public:
  using Reader = WeightReader;
  using T = typename Reader::T;
  static constexpr bool kIsForHopper = kWgmma;
  static constexpr int kRows = kTileRows, kWarps = kTileWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kOutputs = kWarps * kWarpOutputs, kDepth = Reader::kDepth;
  static constexpr int kSlabBytes = kRows * kSlabRowBytes, kInputBytes = kDepth / kSlabColumns * kSlabBytes;
  static constexpr int kStageBytes = kInputBytes + kWarps * Reader::kWarpBytes;
  static constexpr int kMostStages = 6, kFixedBytes = kSlabAlignment + Reader::kTableBytes + sizeof(Ring<kMostStages>);
  static constexpr int kMostBytes = kWgmma ? kHopperSharedBytes : kPortableSharedBytes;
  static constexpr int kStages = std::min(kMostStages, (kMostBytes - kFixedBytes) / kStageBytes);
  static constexpr int kSharedBytes = kFixedBytes + kStages * kStageBytes;
  // A warpgroup's last product may still read the stage before the current one.
  static constexpr int kStagesAhead = kStages - (kWgmma ? 2 : 1);
  static_assert(kStagesAhead > 0 && kSharedBytes <= kMostBytes);

  Reader reader;
  // Lane 4g + t has, at 4j + 2s + i, the sum of its side s and row 8j + 2t + i, without the reader's output_scale().
  float sums[kRows / 2];

  // Reads no global memory.
  __device__ TileProduct(const Element& element, void* shared)
      : stages{(shared_address(shared) + kSlabAlignment - 1) & ~(kSlabAlignment - 1u)} {
    reader.prepare(element, stages + kStages * kStageBytes, kThreads);
    if constexpr (kWgmma) {
      if (threadIdx.x == 0) ring().init(1, kWarps), fence_shared_writes();
    }
  }

  // Sums over the inputs from `first`, a multiple of kDepth, to `stop`, which is one too or else the end of a row. The
  // reader must have been aimed. `x` is MappedRows, or else x(i) points at row i. Sums past `rows` are arbitrary.
  template <class Rows>
  __device__ void run(Rows x, int rows, int first, int stop) {
    constexpr bool kIsMapped = std::is_same_v<Rows, MappedRows>;
    const int weight_place = kInputBytes + warp_index() * Reader::kWarpBytes;
    const auto copy_rows = copier_of(x, rows, stop);
    const auto copy = [&](unsigned use, int input) {
      if (input < stop) {
        reader.copy(stage_of(use) + weight_place, input), copy_rows(use, input);
        if (kStagesAhead < 2) reader.prefetch(input + 2 * kDepth);
      }
      commit_copies();
    };
    const auto release = [&](unsigned use) {
      if constexpr (kIsMapped) {
        if (is_elected()) ring().release(use);
      }
    };

    __syncthreads();  // the table is filled, and an earlier run has left the stages
    reader.begin(first);
#pragma unroll 1
    for (int ahead = 0; ahead < kStagesAhead; ++ahead) copy(uses + ahead, first + ahead * kDepth);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums[i] = 0.f;

    StepFragments fragments[2];
#pragma unroll 1
    for (int input = first; input < stop; input += kDepth, ++uses) {
      wait_for_commits<kStagesAhead - 1>();
      if constexpr (kWgmma && !kIsMapped) fence_shared_writes();
      kIsMapped ? __syncwarp() : __syncthreads();
      const Shared stage = stage_of(uses);
      StepFragments raw = reader.load(stage + weight_place, 0);
      copy(uses + kStagesAhead, input + kStagesAhead * kDepth);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        reader.decode(fragments[step % 2], raw, step, input + step * kStepInputs);
        if (step + 1 < kSteps) raw = reader.load(stage + weight_place, step + 1);
        if (kIsMapped && step == 0) ring().await(uses);
        multiply(fragments[step % 2], stage + step / 2 * kSlabBytes, step % 2, rows);
        if (step == 0 && input > first) release(uses - 1);
      }
    }
    if constexpr (kWgmma) wgmma_wait<0>(), pin(sums);
    if (first < stop) release(uses - 1);
  }

 private:
  static constexpr int kSteps = kDepth / kStepInputs, kSlabs = kDepth / kSlabColumns;

  __device__ Shared stage_of(unsigned use) const { return stages + use % kStages * kStageBytes; }
  __device__ Ring<kStages>& ring() const {
    return (stages + (kStages * kStageBytes + Reader::kTableBytes)).template as<Ring<kStages>>();
  }

  // These give a function that starts to copy x for one stage.
  __device__ auto copier_of(MappedRows x, int, int) const {
    return [this, x, is_feeder = warp_index() == 0](unsigned use, int input) {
      if (!is_feeder) return;
      TransactionBarrier& full = ring().claim(use);
      if (is_elected()) {
        full.arrive_expecting(kInputBytes);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          const Shared target = stage_of(use) + slab * kSlabBytes;
          copy_box(&target.as<char>(), x.map, full, input + slab * kSlabColumns, x.first_row, 0, 0);
        }
      }
    };
  }

  template <class RowOf>
  __device__ auto copier_of(RowOf row_of, int rows, int stop) const {
    constexpr int kPassRows = kThreads / 8, kPasses = ceil_div(kRows, kPassRows);
    const int row = threadIdx.x / 8, own_input = threadIdx.x % 8 * 8;
    const int place = kept(row * kSlabRowBytes + (threadIdx.x ^ row) % 8 * 16), own_stop = kept(stop - own_input);
    Pack<const T*, kPasses> x;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      x[pass] = kept(row_of(min(row + pass * kPassRows, rows - 1)) + own_input);
    return [this, x, row, rows, place, own_stop](unsigned use, int input) {
#pragma unroll
      for (int i = 0; i < kPasses * kSlabs; ++i) {
        const int pass = i % kPasses, slab = i / kPasses, skipped = slab * kSlabColumns;
        const Shared target = stage_of(use) + place + (slab * kSlabBytes + pass * kPassRows * kSlabRowBytes);
        if (row + pass * kPassRows >= rows) continue;
        copy_to_stage(target, x[pass] + unsigned(input) + skipped, input + skipped < own_stop);
      }
    };
  }

  // By one half of a slab. A warpgroup returns once the step before this one has ended.
  __device__ void multiply(StepFragments& weights, Shared slab, int half, int rows) {
    if constexpr (kWgmma) {
      const SlabDescriptor x(&slab.as<char>(), 16);
      pin(weights.words[0]), pin(weights.words[1]);
      wgmma_begin();
#pragma unroll
      for (int i = 0; i < 2; ++i) wgmma_on_rows<T, kRows>(sums, weights.words[i], x.at(64 * half + 32 * i));
      wgmma_commit();
      wgmma_wait<1>();
    } else {
      const int lane = threadIdx.x % kWarpSize;
      const Shared own = slab + (lane % 8 * kSlabRowBytes + ((4 * half + lane / 8) ^ lane % 8) * 16);
#pragma unroll
      for (int first = 0; first < kRows; first += 16) {
        if (first && first >= rows) break;
        uint32_t x[2][4];
#pragma unroll
        for (int j = 0; j < 2; ++j) load_matrices<false>(x[j], &(own + (first + 8 * j) * kSlabRowBytes).as<char>());
#pragma unroll
        for (int i = 0; i < 4; ++i) mma<T>(sums + first / 2 + i % 2 * 4, weights.words[i / 2], x[i % 2] + i / 2 * 2);
      }
    }
  }

  Shared stages;
  unsigned uses = 0;  // of stages, in all runs so far
};

}  // namespace fastpatch
