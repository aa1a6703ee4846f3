// Copies scores to fp32, with -inf for the tokens that Whisper's rules for timestamps forbid.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

struct TimestampParams {
  Array scores;  // [rows, tokens]
  int64_t scores_stride;
  const int64_t* text;  // [rows, length]
  int64_t text_stride;
  float* out;  // contiguous [rows, tokens]
  int rows, tokens, length;
  int start, first_timestamp, end_token, last_opening;
  bool weighs;
};

cudaError_t constrain_timestamps(const TimestampParams& params, cudaStream_t stream);

}  // namespace fastpatch
