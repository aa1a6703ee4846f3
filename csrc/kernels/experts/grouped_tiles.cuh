// How grouped products are cut into tiles, and how one warpgroup feeds those to shared memory.
//
// A tile is 256 columns of the result, which are wgmma's rows, by up to 160 of its rows, which are wgmma's columns.
// That way round, a tile can be as short as its group, and a reader of another weight format could feed registers.
#pragma once

#include "common/group.cuh"
#include "common/tensor_map.cuh"
#include "kernels/experts/grouped.h"

namespace fastpatch {

// What fills a tile's columns.
enum class Operand { kWeight, kTransposedWeight, kRows };

constexpr int kTileColumns = 256, kGranule = 32, kMostGranules = 5, kOuterRows = 128, kStages = 4;
constexpr int kSlabBytes = kSlabColumns * kSlabRowBytes;  // of a square one

struct Tile {
  int expert, first, slots;  // the sorted rows that it reads
  int row, column;           // where it starts in the result; `row` is for outer products, within the expert's matrix
  int steps;                 // of 64 terms of the sums; 0 once no tile is left
};

struct Stage {
  char columns[kTileColumns / kSlabColumns][kSlabBytes], rows[kMostGranules * kGranule * kSlabRowBytes];
};

struct Shared {
  Stage stages[kStages];
  char outgoing[2][2][kGranule * kSlabRowBytes];  // two slabs for each warpgroup
  Ring<kStages> ring;
  Tile tiles[kStages];  // A tile comes with its first stage.
  unsigned tickets[2];
};

// Where one of a tile's four slabs starts among the outputs. With a gate, each pair has the gate's and then the up's.
inline __device__ int slab_column(const GroupedParams& p, const Tile& tile, int slab) {
  return tile.column + (p.gate.weights ? slab / 2 * kSlabColumns + slab % 2 * p.columns : slab * kSlabColumns);
}

// Finds tiles by their numbers, which must rise. Each lane of a warp holds one of 32 groups.
template <bool kIsOuter>
struct TileFinder {
  int first_group = -kWarpSize, start = 0, slots = 0;
  unsigned tiles = 0, end = 0;  // of the lane's group, and of all groups up to it

  static __device__ int row_tiles(const GroupedParams& p, int slots) {
    return kIsOuter ? (p.x.width + kOuterRows - 1) / kOuterRows
                    : (slots + kMostGranules * kGranule - 1) / (kMostGranules * kGranule);
  }

  __device__ Tile find(const GroupedParams& p, unsigned number) {
    const int groups = p.groups.experts + !kIsOuter, width = p.gate.weights ? kTileColumns / 2 : kTileColumns;
    const unsigned across = (p.columns + width - 1) / width;
    for (unsigned passed; number >= (passed = from_lane(end, kWarpSize - 1));) {
      if ((first_group += kWarpSize) >= groups) return {};
      const int group = first_group + threadIdx.x % kWarpSize;
      start = p.groups.starts[min(group, groups)], slots = p.groups.starts[min(group + 1, groups)] - start;
      tiles = group < groups ? row_tiles(p, slots) * across : 0;
      unsigned total;
      end = passed + Group<>{kWarpSize}.inclusive_sum<unsigned>(tiles, false, total, nullptr);
    }
    const int owner = __popc(__ballot_sync(~0u, end <= number)), expert = first_group + owner;
    const int first = from_lane(start, owner), count = from_lane(slots, owner);
    const unsigned place = number - from_lane(end - tiles, owner);
    const int down = place / across, column = place % across * width;
    if (kIsOuter) return {expert, first, count, down * kOuterRows, column, max((count + 63) / 64, 1)};
    // A group's granules are shared evenly, as a short tile would read as many weights as a long one.
    const unsigned granules = (count + kGranule - 1) / kGranule, parts = row_tiles(p, count);
    const auto edge = [&](unsigned i) { return min(int(i * (granules / parts) + min(i, granules % parts)) * kGranule, count); };
    return {expert, first + edge(down), edge(down + 1) - edge(down), 0, column, (p.x.width + 63) / 64};
  }
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Eight threads copy a row of a slab, so each has a place in every 16th row.
template <Operand kOperand>
struct Feeder {
  static constexpr bool kIsOuter = kOperand == Operand::kRows;
  static constexpr int kOwnRows = (kIsOuter ? kSlabColumns : kMostGranules * kGranule) / 16;
  using Rows = Pack<unsigned, kOwnRows>;

  const GroupedParams& p;
  const CUtensorMap& weights;
  Shared& shared;
  const int line = threadIdx.x / 8, pack = threadIdx.x % 8;

  // The thread's slot `i` from the tile's `offset` on. Past the tile's end it is one that may be read.
  __device__ unsigned sorted_row(const Tile& tile, int offset, int i) const {
    return min(tile.first + offset + line + 16 * i, p.groups.slots - 1);
  }

  __device__ Rows slots_at(const Tile& tile, int offset) const {
    Rows slots = {};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      if (kIsOuter || p.x.of_tokens) slots[i] = p.groups.order[sorted_row(tile, offset, i)];
    return slots;
  }

  // The rows of `matrix` for those slots.
  __device__ Rows rows_of(const SlotRows& matrix, const Tile& tile, int offset, Rows slots) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      slots[i] = matrix.of_tokens ? slots[i] / p.groups.slots_per_token : sorted_row(tile, offset, i);
    return slots;
  }

  // What lies past the `count` or the matrix's width arrives as zeros.
  __device__ void copy_slab(char* slab, const SlotRows& matrix, const Rows& rows, int count, int column) const {
    column += 8 * pack, slab += line * kSlabRowBytes + (pack ^ line % 8) * 16;
    const bool is_inside = column < matrix.width;
    const uint16_t* source = static_cast<const uint16_t*>(matrix.data) + (is_inside ? column : 0);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (kIsOuter || 16 * i < count)
        copy_async(slab + 16 * i * kSlabRowBytes, source + uint64_t(rows[i]) * unsigned(matrix.width),
                   is_inside && line + 16 * i < count);
    }
  }

  // Every thread arrives at the stage's barrier once its copies have landed, and the first one also for the rest.
  template <class Copy>
  __device__ void fill(unsigned use, const Tile& tile, int step, Copy copy) const {
    TransactionBarrier& full = shared.ring.claim(use);
    Stage& stage = shared.stages[use % kStages];
    if (threadIdx.x == 0) {
      if (step == 0) shared.tiles[use % kStages] = tile;
      const int slabs = kIsOuter || !tile.steps ? 0 : kTileColumns / kSlabColumns;
      full.arrive_expecting(slabs * kSlabBytes);
      for (int slab = 0; slab < slabs; ++slab) {
        int inner = step * kSlabColumns, outer = slab_column(p, tile, slab);
        if (kOperand == Operand::kTransposedWeight) inner = outer, outer = step * kSlabColumns;
        copy_box(stage.columns[slab], weights, full, inner, outer, tile.expert, 0);
      }
    }
    copy(stage);
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
  }

  // Tiles differ in their work, so each block draws its next from a counter. Slots are read a step before their rows.
  __device__ void run() const {
    TileFinder<kIsOuter> finder;
    Tile next = finder.find(p, blockIdx.x);
    Rows upcoming = slots_at(next, 0);
    unsigned use = 0;
    for (unsigned round = 0; next.steps; ++round) {
      const Tile tile = next;
      unsigned ticket = 0;
      Rows x, y;
      for (int step = 0; step < tile.steps; ++step, ++use) {
        const int offset = step * kSlabColumns;
        if (threadIdx.x == 0 && step == max(tile.steps - 4, 0)) ticket = atomicAdd(p.tickets, 1);
        if (kIsOuter || step == 0) x = rows_of(p.x, tile, offset, upcoming);
        if (kIsOuter) y = rows_of(p.y, tile, offset, upcoming);
        if (step + 1 == tile.steps) {
          if (threadIdx.x == 0) shared.tickets[round % 2] = ticket;
          barrier_sync(3, kWarpgroupSize);
          next = finder.find(p, gridDim.x + shared.tickets[round % 2]);
          upcoming = slots_at(next, 0);
        } else if (kIsOuter) {
          upcoming = slots_at(tile, offset + kSlabColumns);
        }
        fill(use, tile, step, [&](Stage& stage) {
          if constexpr (kIsOuter) {
#pragma unroll
            for (int slab = 0; slab < kTileColumns / kSlabColumns; ++slab)
              copy_slab(stage.columns[slab], p.y, y, tile.slots - offset, tile.column + slab * kSlabColumns);
#pragma unroll
            for (int slab = 0; slab < kOuterRows / kSlabColumns; ++slab)
              copy_slab(stage.rows + slab * kSlabBytes, p.x, x, tile.slots - offset, tile.row + slab * kSlabColumns);
          } else {
            copy_slab(stage.rows, p.x, x, tile.slots, offset);
          }
        });
      }
    }
    fill(use, next, 0, [](Stage&) {});
    wait_for_copies();
  }
};

#endif

}  // namespace fastpatch
