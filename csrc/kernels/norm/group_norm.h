// Group norm of a contiguous [batch, channels, positions] tensor, with an add before it and SiLU after it.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kGroupNormChunk = 8192;  // the values of one group that a block takes

struct GroupNormParams {
  Array x, out;
  Array addend;        // [batch, channels], optional
  Array weight, bias;  // [channels], optional
  float2* moments;     // scratch for each chunk of each group
  int64_t batch;
  int channels, groups, positions;  // The positions are a multiple of 8.
  float eps;
  bool applies_silu;
};

cudaError_t group_norm(const GroupNormParams& params, cudaStream_t stream);

}  // namespace fastpatch
