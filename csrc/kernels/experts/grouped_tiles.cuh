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
  char columns[kTileColumns / kSlabColumns * kSlabBytes], rows[kMostGranules * kGranule * kSlabRowBytes];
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
    const auto edge = [&](unsigned i) {
      return min(int(i * (granules / parts) + min(i, granules % parts)) * kGranule, count);
    };
    return {expert, first + edge(down), edge(down + 1) - edge(down), 0, column, (p.x.width + 63) / 64};
  }
};

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// The copy engine fetches the weight, or the sorted matrix of an outer product. The threads gather the other operand:
// eight of them copy a row of a slab, so each has a place in every 16th row.
template <Operand kOperand>
struct Feeder {
  static constexpr bool kIsOuter = kOperand == Operand::kRows;
  static constexpr int kOwnRows = (kIsOuter ? kSlabColumns : kMostGranules * kGranule) / 16;
  static constexpr int kColumnSlabs = kTileColumns / kSlabColumns, kRowSlabs = kIsOuter ? kOuterRows / kSlabColumns : 1;
  using Rows = Pack<unsigned, kOwnRows>;

  const GroupedParams& p;
  const CUtensorMap& map;
  Shared& shared;
  const int line = threadIdx.x / 8, pack = threadIdx.x % 8;
  const bool gathers_columns = kIsOuter && p.y.of_tokens, gathers_tokens = kIsOuter || p.x.of_tokens;
  const SlotRows gathered = gathers_columns ? p.y : p.x;
  // A slot times `reciprocal`, shifted by `shift`, is its token, exactly below 2^30. Dividing would delay every step.
  const int shift = 62 - __clz(p.groups.slots_per_token - 1);
  const unsigned reciprocal = ((1ull << shift) - 1) / p.groups.slots_per_token + 1;

  // The thread's slots, or sorted rows, from `first` on. Those past the tile's end are valid too.
  __device__ Rows slots_from(int first) const {
    Rows slots;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      slots[i] = min(first + line + 16 * i, p.groups.slots - 1);
      if (gathers_tokens) slots[i] = p.groups.order[slots[i]];
    }
    return slots;
  }

  __device__ Rows rows_of(Rows slots) const {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      if (gathers_tokens) slots[i] = uint64_t(slots[i]) * reciprocal >> shift;
    return slots;
  }

  // Terms of the sums that do not exist arrive as zeros. Other rows and columns that do not exist are never stored.
  __device__ void gather(Stage& stage, const Tile& tile, int offset, const Rows& rows) const {
    const int column = (!kIsOuter ? offset : gathers_columns ? tile.column : tile.row) + 8 * pack;
    const int end = kIsOuter ? min(gathered.width - column, gathers_columns ? kTileColumns : kOuterRows) : 0;
    char* target = (gathers_columns ? stage.columns : stage.rows) + line * kSlabRowBytes + (pack ^ line % 8) * 16;
    const uint16_t* sources[kOwnRows];
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      sources[i] = static_cast<const uint16_t*>(gathered.data) + column + uint64_t(rows[i]) * unsigned(gathered.width);
#pragma unroll
    for (int slab = 0; slab < (kIsOuter ? kColumnSlabs : 1); ++slab) {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (kIsOuter ? slab * kSlabColumns < end : line + 16 * i < tile.slots)
          copy_async(target + slab * kSlabBytes + 16 * i * kSlabRowBytes, sources[i] + slab * kSlabColumns,
                     kIsOuter ? offset + line + 16 * i < tile.slots : column < gathered.width);
      }
    }
  }

  // A box of a sorted matrix may reach into the next group. Those rows meet the other operand's zeros.
  __device__ void fetch(Stage& stage, const Tile& tile, int offset, TransactionBarrier& full) const {
    const int slabs = gathers_columns ? kRowSlabs : kColumnSlabs;
    char* target = gathers_columns ? stage.rows : stage.columns;
    full.arrive_expecting(slabs * kSlabBytes);
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab, target += kSlabBytes) {
      if constexpr (kIsOuter) {
        const int column = (gathers_columns ? tile.row : tile.column) + slab * kSlabColumns;
        copy_box(target, map, full, column, tile.first + offset, 0, 0);
      } else if constexpr (kOperand == Operand::kWeight) {
        copy_box(target, map, full, offset, slab_column(p, tile, slab), tile.expert, 0);
      } else {
        copy_box(target, map, full, slab_column(p, tile, slab), offset, tile.expert, 0);
      }
    }
  }

  // Every thread arrives at a stage's barrier once its copies have landed. The first one also does so for the rest.
  static __device__ void arrive_after_copies(TransactionBarrier& full) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
  }

  // Tiles differ in their work, so each block draws its next from a counter. Slots are read a step before their rows.
  __device__ void run() const {
    TileFinder<kIsOuter> finder;
    Tile next = finder.find(p, blockIdx.x);
    Rows upcoming = slots_from(next.first);
    unsigned use = 0;
    for (unsigned round = 0; next.steps; ++round) {
      const Tile tile = next;
      unsigned ticket = 0;
      Rows rows;
      for (int step = 0; step < tile.steps; ++step, ++use) {
        const int offset = step * kSlabColumns;
        if (kIsOuter || step == 0) rows = rows_of(upcoming);
        // With atomicAdd, the compiler would have the warp wait for the ticket here.
        if (threadIdx.x == 0 && step == max(tile.steps - 4, 0)) ticket = atomicInc(p.tickets, INT32_MAX);
        if (step + 1 == tile.steps) {
          if (threadIdx.x == 0) shared.tickets[round % 2] = ticket;
          barrier_sync(3, kWarpgroupSize);
          next = finder.find(p, gridDim.x + shared.tickets[round % 2]);
        }
        if (kIsOuter || step + 1 == tile.steps)
          upcoming = slots_from(step + 1 == tile.steps ? next.first : tile.first + offset + kSlabColumns);
        TransactionBarrier& full = shared.ring.claim(use);
        if (threadIdx.x == 0) {
          if (step == 0) shared.tiles[use % kStages] = tile;
          fetch(shared.stages[use % kStages], tile, offset, full);
        }
        gather(shared.stages[use % kStages], tile, offset, rows);
        arrive_after_copies(full);
      }
    }
    TransactionBarrier& full = shared.ring.claim(use);
    if (threadIdx.x == 0) shared.tiles[use % kStages] = {}, full.arrive();
    arrive_after_copies(full);
    wait_for_copies();
  }
};

#endif

}  // namespace fastpatch
