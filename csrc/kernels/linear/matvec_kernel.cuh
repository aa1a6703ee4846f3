// The matrix-vector kernel, for any reader of weights.
//
// A block's workers only stream weights, and leave their sums in shared memory. Its last warps, the finishers, add them
// up and run the epilogue meanwhile, so the two kinds of work share neither time nor registers.
#pragma once

#include "kernels/linear/matvec_launch.h"
#include "kernels/linear/matvec_prologue.cuh"
#include "kernels/linear/matvec_sums.cuh"

namespace fastpatch {

// Shared memory holds the reader's tables, the stage, and then two turns of each team's sums, so that one barrier a
// tile is enough.
struct MatvecPlan {
  MatvecShape shape;
  StageShape stage;
  int workers, span, tile_stride;
  int quad_bytes, team_bytes, turn_bytes;  // a quad is four warps' sums
};

template <class WeightReader, MatvecInput kInput>
struct MatvecBlock {
  using Reader = WeightReader;
  using T = typename Reader::T;
  static constexpr bool kStaged = kInput == MatvecInput::kStaged;
  static constexpr int kRows = kStaged ? most_staged_rows(sizeof(T)) : kInput == MatvecInput::kEightRows ? 8 : 16;
  static constexpr int kHalves = ceil_div(kRows, 8), kRun = kSteps * Reader::kStep;
  // Where registers allow, x is fetched as far ahead as the weights.
  static constexpr bool kFetchesAhead = !kStaged && Reader::kLaneInputs == 8;
  static constexpr bool kSwizzles = Reader::kLaneInputs == 32;
  // A finisher takes one row in every so many. With packed weights, workers need all the room for warps that there is.
  static constexpr int kFinishRows = Reader::kTableBytes > 0 ? 4 : 8, kFinishPasses = ceil_div(kRows, kFinishRows);
  // On one multiprocessor, as its registers allow.
  static constexpr int kMostWarps = kRows == 16 ? 16 : Reader::kTableBytes > 0 ? 20 : kStaged ? 32 : 24;
  using Sums = std::conditional_t<sizeof(T) == 2, TensorCoreSums<Reader, kRows>, FloatSums<Reader, kRows>>;

  const MatvecParams& p;
  const MatvecPlan& plan;
  Shared shared;

  __device__ Shared sums_of(int team) const {
    return shared + (Reader::kTableBytes + plan.stage.bytes + team * plan.team_bytes);
  }

  __device__ void work(int worker) const {
    const int team = unsigned(worker) / plan.shape.warps, warp = worker - team * plan.shape.warps;
    const int own = threadIdx.x % 4 * Reader::kLaneInputs;
    int tile = team * gridDim.x + blockIdx.x;
    Reader reader;
    const auto aim_at = [&](int tile) { reader.aim(p, {p, tile, int(threadIdx.x % kWarpSize / 4)}); };
    aim_at(min(tile, plan.shape.tiles - 1));
    const int first = tile < plan.shape.tiles ? warp * kRun + own : p.inputs;
    reader.fetch_run(p, first);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) reader.fetch(p, step, first);

    const Stage<T> stage(p, plan.stage, shared + Reader::kTableBytes, 0);
    if constexpr (kStaged) stage.prepare();
    reader.prepare(p, shared, plan.workers * kWarpSize);
    const Shared row = stage.row_at(Sums::row_of(0)) + own * sizeof(T);
    const int swap = kSwizzles && threadIdx.x & 2 ? 32 : 0;
    const Shared staged = (row + swap).pinned(), later_parts = kSwizzles ? (row + -swap).pinned() : staged;
    Shared target = (sums_of(team) + (warp / 4 * plan.quad_bytes + warp % 4 * 4 + Sums::place())).pinned();
    // With all its weights asked for, a short launch lets the next ask too: a tenth off a small model's step.
    if (plan.shape.is_one_round) release_next_kernel();
    await_earlier_kernels();
    if constexpr (kStaged) {
      stage.fill(blockIdx.x == 0);
    } else if constexpr (Reader::kTableBytes > 0) {
      wait_for_copies();
      sync_warps<kPrologueBarrier>(plan.workers);
    }

    const auto load_values = [&](int index, int step, int part, int first) {
      const int row = Sums::row_of(index), offset = step * Reader::kStep + part * kPackSize<T>;
      const bool exists = row < p.rows && first < p.inputs - step * Reader::kStep;
      const T* source = static_cast<const T*>(p.x.data) + (row * p.inputs + first) + offset;
      return bit_cast<Words>(load_if<kPackSize<T>>(exists, source));
    };
    Words fetched[kSteps][kHalves];
    const auto fetch_values = [&](int step, int first) {
#pragma unroll
      for (int half = 0; half < (kFetchesAhead ? kHalves : 0); ++half) {
        fetched[step][half] = load_values(half, step, 0, first);
      }
    };
#pragma unroll
    for (int step = 0; step < kSteps; ++step) fetch_values(step, first);

    int lead = blockIdx.x, turn = plan.turn_bytes;
#pragma unroll 1
    do {
      Sums sums;
      int start = tile < plan.shape.tiles ? warp * kRun : p.inputs;
      tile += plan.tile_stride;
#pragma unroll 1
      for (; start < p.inputs; start += plan.span) {
        reader.unpack_run(p, start + own);
        int next = start + plan.span + own;
        if (start + plan.span >= p.inputs && tile < plan.shape.tiles) next = warp * kRun + own, aim_at(tile);
        const auto values = [&](int index, int step, int part) {
          if constexpr (kStaged) {
            const int offset = index * plan.stage.pitch + (start + step * Reader::kStep) * sizeof(T) + part * 16;
            return ((part < 2 ? staged : later_parts) + offset).read_if(sizeof(T) == 4 || Sums::row_of(index) < p.rows);
          } else if constexpr (kFetchesAhead) {
            return fetched[step][index];
          } else {
            return load_values(index, step, part, start + own);
          }
        };
        sums.add(reader, p.rows, values, [&](int step) { reader.fetch(p, step, next), fetch_values(step, next); });
        reader.fetch_run(p, next);  // Any earlier, the run would wait for it: all its loads share a scoreboard.
      }
      sums.store(target, p.rows);
      sync_block();
      target = target + turn, turn = -turn, lead += plan.tile_stride;
    } while (lead < plan.shape.tiles);
  }

  // A thread takes one output of a team's tile, in one row of every kFinishRows.
  __device__ void finish() const {
    const unsigned thread = threadIdx.x - plan.workers * kWarpSize, rows = min(p.rows, kFinishRows);
    const int team = thread / kTileOutputs / rows, row = thread / kTileOutputs - team * rows;
    const int side = thread / kTilePairs % 2;
    const auto bytes_to_sum = [&](int pass) {
      return team < plan.shape.teams && row + kFinishRows * pass < p.rows ? plan.team_bytes : 0;
    };
    Shared sums = (sums_of(team) + (row * kRowBytes + thread % kTileOutputs * kOutputBytes)).pinned();
    if (plan.shape.is_one_round) release_next_kernel();
    if (plan.shape.is_one_round && thread == 0) prefetch_upcoming(p);
#pragma unroll 1
    for (int pass = 0; pass < kFinishPasses && bytes_to_sum(pass); ++pass) {  // the last quad may lack warps
      const Shared last = sums + (kFinishRows * pass * kRowBytes + plan.team_bytes - plan.quad_bytes);
#pragma unroll 1
      for (int warp = plan.shape.warps; warp % 4; ++warp) {
        (last + warp % 4 * 4).as<float>() = (last + (warp % 4 * 4 + plan.turn_bytes)).as<float>() = 0.f;
      }
    }

    int lead = blockIdx.x, turn = plan.turn_bytes;
#pragma unroll 1
    do {
      const int tile = lead + team * gridDim.x;
      const bool has_tile = team < plan.shape.teams && tile < plan.shape.tiles;
      const OutputPair pair(p, has_tile ? tile : lead, thread % kTilePairs);
      const TileOutput at = side ? pair.sides[1] : pair.sides[0];
      OutputEpilogue<T, Reader::kHasOutputScales> epilogues[kFinishPasses];
#pragma unroll
      for (int pass = 0; pass < kFinishPasses; ++pass) {
        epilogues[pass].aim(p, at, row + kFinishRows * pass, has_tile && row + kFinishRows * pass < p.rows);
      }
      await_earlier_kernels();
#pragma unroll
      for (int pass = 0; pass < kFinishPasses; ++pass) epilogues[pass].load(p, at, row + kFinishRows * pass);
      lead += plan.tile_stride;
      sync_block();
#pragma unroll
      for (int pass = 0; pass < kFinishPasses; ++pass) {
        epilogues[pass].finish(p, side, sum_quads(sums + kFinishRows * pass * kRowBytes, bytes_to_sum(pass)));
      }
      sums = sums + turn, turn = -turn;
    } while (lead < plan.shape.tiles);
  }

  // Reads several at a time, so that their latencies overlap.
  __device__ float sum_quads(Shared first, int bytes) const {
    float total = 0.f;
#pragma unroll 1
    for (int done = 0; done < bytes; done += 4 * plan.quad_bytes) {
      Floats<4> quads;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int offset = done + i * plan.quad_bytes;
        quads[i] = sum_of(bit_cast<Floats<4>>((first + offset).read_if(offset < bytes)));
      }
      total += sum_of(quads);
    }
    return total;
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kMostWarps* kWarpSize, 1)
    matvec_kernel(const __grid_constant__ MatvecParams p, const __grid_constant__ MatvecPlan plan) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ __align__(16) char shared[];
  const Block block = {p, plan, {shared_address(shared)}};
  if (const int warp = warp_index(); warp < plan.workers) {
    block.work(warp);
    if (!plan.shape.is_one_round && threadIdx.x == 0) prefetch_upcoming(p);
  } else {
    block.finish();
  }
#else
  __trap();
#endif
}

template <class Block>
cudaError_t launch_matvec_block(MatvecParams p, cudaStream_t stream) {
  using Reader = typename Block::Reader;
  MatvecPlan plan = {matvec_shape(p, Block::kRun, Block::kMostWarps, Block::kFinishRows)};
  const MatvecShape& shape = plan.shape;
  plan.workers = shape.teams * shape.warps, plan.span = shape.warps * Block::kRun;
  plan.tile_stride = shape.teams * shape.blocks;
  plan.quad_bytes = p.rows * kRowBytes, plan.team_bytes = ceil_div(shape.warps, 4) * plan.quad_bytes;
  plan.turn_bytes = shape.teams * plan.team_bytes;
  // Eight lanes read from two rows at once.
  if (Block::kStaged) plan.stage = StageShape(p, p.rows, plan.workers, Block::kRun, Reader::kLaneInputs == 8 ? 64 : 16);
  plan.stage.swizzle = Block::kSwizzles ? 32 : 0;
  share_upcoming(p, shape.blocks);
  const int bytes = Reader::kTableBytes + plan.stage.bytes + 2 * plan.turn_bytes;
  leave_room_for_the_next(matvec_kernel<Block>);
  return launch_early_with_shared(matvec_kernel<Block>, shape.blocks, (plan.workers + shape.finishers) * kWarpSize,
                                  bytes, stream, p, plan);
}

// Only the commonest weights get a kernel for eight rows, which keeps the build short.
template <class Reader, bool kHasEightRows = false>
cudaError_t launch_matvec(const MatvecParams& p, cudaStream_t stream) {
  if (matvec_stages(p)) return launch_matvec_block<MatvecBlock<Reader, MatvecInput::kStaged>>(p, stream);
  if constexpr (kHasEightRows) {
    if (p.rows <= 8) return launch_matvec_block<MatvecBlock<Reader, MatvecInput::kEightRows>>(p, stream);
  }
  return launch_matvec_block<MatvecBlock<Reader, MatvecInput::kSixteenRows>>(p, stream);
}

}  // namespace fastpatch
