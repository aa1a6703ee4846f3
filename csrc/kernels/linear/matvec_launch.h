// What the files of the matrix-vector product call in each other. Each compiles the kernels for some formats.
#pragma once

#include "kernels/linear/matvec.h"

namespace fastpatch {

// Where a kernel finds x.
enum class MatvecInput { kStaged, kEightRows, kSixteenRows };

constexpr int most_staged_rows(int element_size) { return element_size == 2 ? 8 : 4; }

// Each team of `warps` workers takes a tile at a time, and shares out its inputs.
struct MatvecShape {
  int tiles, blocks, teams, warps, finishers;  // finishers are warps too
  bool is_one_round;                           // whether every weight is asked for at the start
};

// `run` is the inputs that a warp has in flight.
MatvecShape matvec_shape(const MatvecParams& p, int run, int most_warps, int finish_rows);

int matvec_tile_count(const MatvecParams& p);
bool matvec_stages(const MatvecParams& p);
cudaError_t matvec_transposed(const MatvecParams& p, cudaStream_t stream);
cudaError_t matvec_quantized(const MatvecParams& p, cudaStream_t stream);
cudaError_t matvec_tiled(const MatvecParams& p, const MatvecTiling& tiling, cudaStream_t stream);

}  // namespace fastpatch
