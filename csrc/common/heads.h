// How kernels see queries, keys and values.
#pragma once

#include <cstdint>

namespace fastpatch {

// [batch, heads, length, head_size] with a dense last axis. Rows start on 16 bytes.
struct HeadArray {
  void* data;
  int64_t batch_stride, head_stride, token_stride;
};

}  // namespace fastpatch
