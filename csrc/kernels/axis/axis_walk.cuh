// How the reduce and cumsum kernels spread an Axis over threads.
#pragma once

#include "common/group.cuh"
#include "kernels/axis/axis.h"

namespace fastpatch {

// A tile takes one chunk of up to `stride` neighbouring columns; each of its groups walks down one column.
struct AxisWalk {
  Axis axis;
  Group<Barrier::kNamed> group;
  int64_t chunk_length, column_tiles, tiles;

  AxisWalk(Axis axis, int steps_per_thread) : axis(axis), chunk_length(ceil_div(axis.length, axis.chunks)) {
    group.stride = power_of_two_for(axis.inner, 64);
    group.size = power_of_two_for(ceil_div(chunk_length, steps_per_thread), kMaxBlockSize / group.stride);
    column_tiles = ceil_div(axis.inner, group.stride);
    tiles = axis.outer * axis.chunks * column_tiles;
  }

  int block_size() const { return std::max(group.size * group.stride, 256); }
  unsigned grid_size() const { return grid_of(ceil_div(tiles, block_size() / (group.size * group.stride))); }

  struct Place {
    bool active;
    int64_t chunk;
    int64_t length;        // of this chunk; 0 for an idle thread
    int64_t first;         // index of the chunk's first element
    int64_t chunk_result;  // index into [outer, chunks, inner]
  };

  __device__ Place place() const {
    const int64_t tile = int64_t(blockIdx.x) * group.tiles_per_block() + group.tile();
    const int64_t column = tile % column_tiles * group.stride + group.column();
    const int64_t slab = tile / column_tiles, chunk = slab % axis.chunks, start = chunk * chunk_length;
    const bool active = tile < tiles && column < axis.inner;
    return {active, chunk, active ? min(chunk_length, axis.length - start) : 0,
            (slab / axis.chunks * axis.length + start) * axis.inner + column, slab * axis.inner + column};
  }
};

inline __device__ void store_accumulated(Array out, int64_t index, float value) {
  store_floats(out, index, Floats<1>{value});
}

inline __device__ void store_accumulated(Array out, int64_t index, int64_t value) {
  if (out.dtype == DType::kInt64) {
    static_cast<int64_t*>(out.data)[index] = value;
  } else {
    static_cast<int32_t*>(out.data)[index] = int32_t(value);
  }
}

}  // namespace fastpatch
