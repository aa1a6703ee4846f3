#include "kernels/linear/matvec_adapters.cuh"
#include "kernels/linear/matvec_kernel.cuh"

namespace fastpatch {

namespace {

constexpr int kMostStagedBytes = 40 * 1024, kMostTeams = 8;

}  // namespace

bool matvec_can_stage(int rows, int operand_rows, int inputs, int element_size, bool is_packed) {
  // Packed weights have no other way to read x here, and leave room for their table and the sums.
  const int most = !is_packed
                       ? kMostStagedBytes
                       : std::min(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - 58 * 1024, 120 * 1024);
  const int64_t padded = is_packed ? ceil_div(inputs, 512) * 512 : inputs;
  return rows <= most_staged_rows(element_size) && (rows + operand_rows) * padded * element_size <= most;
}

bool matvec_stages(const MatvecParams& p) {
  return p.has_prologue() || matvec_can_stage(p.rows, 0, p.inputs, size_of(p.x.dtype), p.element.bits() < 16);
}

int matvec_tile_count(const MatvecParams& p) {
  const MatvecLayer& last = p.layers[kMostMatvecLayers - 1];
  return last.first_tile + ceil_div(last.outputs, kTileOutputs);
}

// One block to a multiprocessor, in the teams that wait for memory the fewest times in turn.
MatvecShape matvec_shape(const MatvecParams& p, int run, int most_warps, int finish_rows) {
  const int tiles = matvec_tile_count(p), runs = ceil_div(p.inputs, run);
  const int each = ceil_div(tiles, multiprocessor_count());
  MatvecShape best = {};
  int fewest = INT32_MAX;
  for (int teams = 1; teams <= std::min(each, kMostTeams); ++teams) {
    const int finishers = ceil_div(teams * std::min(p.rows, finish_rows) * kTileOutputs, kWarpSize);
    const int most = (most_warps - finishers) / teams;
    const int least = matvec_stages(p) ? ceil_div(p.rows, teams) : 1;  // the prologue has a warp or more for each row
    if (most < least) break;
    const int warps = std::max<int>(ceil_div(runs, ceil_div(runs, most)), least);
    const int rounds = ceil_div(each, teams) * ceil_div(runs, warps);
    if (rounds < fewest)
      fewest = rounds, best = {tiles, int(ceil_div(tiles, each)), teams, warps, finishers, rounds == 1};
  }
  return best;
}

cudaError_t matvec(MatvecParams p, const MatvecTiling& tiling, cudaStream_t stream) {
  int tiles = 0;
  bool has_adapter = false;
  const bool gated = p.epilogue == Epilogue::kGate;
  for (MatvecLayer& layer : p.layers) {
    layer.first_tile = tiles;
    if (!gated || &layer == p.layers) tiles += ceil_div(layer.outputs, gated ? kTilePairs : kTileOutputs);
    has_adapter |= layer.adapter.rank > 0;
  }
  if (has_adapter) {
    if (const cudaError_t status = project_down(p, stream)) return status;
    p.x.data = p.norm.weight ? p.norm.out : p.sandwich.norm.weight ? p.sandwich.total : p.x.data;
    p.sandwich = {}, p.norm = {};
  }
  if (tiling.rows) return matvec_tiled(p, tiling, stream);
  if (p.element.format == WeightFormat::kTransposed) return matvec_transposed(p, stream);
  if (p.element.format != WeightFormat::kPlain) return matvec_quantized(p, stream);
  return dispatch_float(p.x.dtype, [&](auto tag) {
    using T = typename decltype(tag)::type;
    return launch_matvec<RowReader<T>, sizeof(T) == 2>(p, stream);
  });
}

}  // namespace fastpatch
