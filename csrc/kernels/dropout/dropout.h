// Dropout on a contiguous tensor that starts on 16 bytes.
#pragma once

#include "common/dropout.h"
#include "common/dtype.h"

namespace fastpatch {

cudaError_t dropout(Array x, Array out, int64_t count, DropoutParams params, cudaStream_t stream);

}  // namespace fastpatch
