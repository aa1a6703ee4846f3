// What the chunked delta rule's kernels hand to each other.
//
// q and k enter the products as they came. Their lengths are among the fp32 scales, and so cost no rounding.
#pragma once

#include "kernels/recurrent/delta_chunks.h"
#include "kernels/recurrent/delta_rule.h"
#include "kernels/recurrent/squares.cuh"

namespace fastpatch {

constexpr int kChunk = 64, kKeySize = kLargestDeltaHead, kSliceValues = 64;
constexpr int kTokenSquares = kChunk / kSide, kKeySquares = kKeySize / kSide;
// Factors are rounded to bf16, but some are split into several such terms. In the forward pass those are the ones that
// lead to the new state, which is an fp32 result. In the backward pass they are the ones of a product with the inverse,
// which cancels where keys repeat.
constexpr int kStateTerms = 3, kBackwardTerms = 2;
// The backward pass takes a smaller beta for this one, as it divides by it.
constexpr float kLeastBeta = 1e-12f;

using TokenTile = BlockTile<kChunk, kChunk>;
using KeyTile = RowTile<kChunk, kKeySize>;
using ValueTile = RowTile<kChunk, kSliceValues>;

// A number for each token of a chunk.
struct alignas(16) Scales {
  float q_scale[kChunk], k_scale[kChunk], beta[kChunk], log_decay[kChunk];  // The last is y.
  float q_read[kChunk], k_read[kChunk];                                     // q_scale and k_scale times exp(y)
  float k_write[kChunk];                                                    // k_scale times D[last]

  __device__ float decay(int later, int earlier) const { return __expf(log_decay[later] - log_decay[earlier]); }
  __device__ float whole_decay() const { return expf(log_decay[kChunk - 1]); }
};

// What a head's chunk needs that does not depend on the state. Squares above the diagonal are left unwritten.
struct Chunk {
  TokenTile inverse[kStateTerms], scores;  // The scores are Q K' * D.
  Scales scales;
};

// What the backward pass's scans leave of a chunk, for some of the values. A row is a value.
struct Slice {
  BlockTile<kSliceValues, kKeySize> state, d_next_state;
  BlockTile<kSliceValues, kChunk> errors;
};

__host__ __device__ inline int chunk_count(int tokens) { return (tokens + kChunk - 1) / kChunk; }
__host__ __device__ inline int slice_count(int values) { return (values + kSliceValues - 1) / kSliceValues; }

// One head's chunk. The scratch memory holds all the Chunks, and then all the Slices.
struct Place {
  const DeltaChunksParams& p;
  int batch, head, chunk;

  __device__ int64_t index() const { return (int64_t(batch) * p.heads + head) * chunk_count(p.tokens) + chunk; }
  __device__ Chunk* prepared() const { return static_cast<Chunk*>(p.scratch) + index(); }
  __device__ Slice* slices() const {
    return reinterpret_cast<Slice*>(Place{p, p.batch, 0, 0}.prepared()) + index() * slice_count(p.value_size);
  }

  __device__ int tokens_left() const { return p.tokens - chunk * kChunk; }
  __device__ int64_t offset(const Sequence& x, int token) const {
    return x.offset(batch, chunk * kChunk + token, head);
  }
  __device__ Window keys(const Sequence& x) const {
    const int64_t start = x.offset(batch, chunk * kChunk, head / (p.heads / p.key_heads));
    return {static_cast<Bf16*>(x.array.data) + start, x.token_stride, tokens_left(), p.key_size};
  }
  __device__ Window values(const Sequence& x, int first) const {
    Bf16* corner = static_cast<Bf16*>(x.array.data) + offset(x, 0) + first;
    return {corner, x.token_stride, tokens_left(), p.value_size - first};
  }
};

// Adds these squares of Q K' and K K', for q and k as they came.
template <int kSquares>
__device__ void add_dot_products(Square (&qk)[kSquares], Square (&kk)[kSquares], KeyTile& q, KeyTile& k, int row,
                                 int column) {
#pragma unroll 2
  for (int key = 0; key < kKeySize; key += kSide) {
    const Factor queries = left_factor(q, row, key), keys = left_factor(k, row, key);
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const Factor others = right_factor<Read::kTransposed>(k, key, column + i * kSide);
      add_product(qk[i], queries, others), add_product(kk[i], keys, others);
    }
  }
}

}  // namespace fastpatch
