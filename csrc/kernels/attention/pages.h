// A cache in pages. A page holds kPageTokens tokens of one row for all layers, and may lie anywhere in memory.
#pragma once

#include "common/dtype.h"
#include "common/heads.h"

namespace fastpatch {

constexpr int kPageTokens = 64;

// A row of the table has the count of that row's tokens, and then the addresses of its pages in order.
struct PageTable {
  const int64_t* rows;  // null for a cache that is not in pages
  int64_t stride;
};

// Copies the last `tokens` tokens of each row, of which a shorter row has only the last ones.
struct CopyPagesParams {
  PageTable table;
  HeadArray keys, values;          // [batch, heads, tokens, head size]
  int64_t key_start, value_start;  // in bytes within a page, of [heads, kPageTokens, head size]
  int batch, heads, tokens, head_size, element_bytes;
  bool is_to_pages;
};

cudaError_t copy_pages(const CopyPagesParams& params, cudaStream_t stream);

}  // namespace fastpatch
