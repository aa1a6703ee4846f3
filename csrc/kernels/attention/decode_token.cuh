// Brings a block's queries, and the step's new key and value, into shared memory. It norms and rotates them on the way.
#pragma once

#include "common/group.cuh"
#include "kernels/attention/decode_attention.h"

namespace fastpatch {

// Has an address worked out here, ahead of a wait, and not where it is used.
template <class T>
__device__ T* ready(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <class T>
__device__ T* row_at(T* head, const HeadArray& x, unsigned key) {
  return head + uint64_t(key) * unsigned(x.token_stride);  // one instruction
}

// Takes an offset within a page.
template <class T>
__device__ T* in_page(T* offset, int64_t page) {
  T* address = reinterpret_cast<T*>(reinterpret_cast<int64_t>(offset) + page);
  __builtin_assume(__isGlobal(address));
  return address;
}

// The heads that one block serves. They share their keys.
struct HeadGroup {
  int batch, kv_head, first, count;
  bool is_first_of_kv_head;

  template <class T>
  __device__ T* start(const HeadArray& x, int head) const {
    return static_cast<T*>(x.data) + batch * x.batch_stride + head * x.head_stride;
  }
};

// The padding puts neighbouring rows into different banks. Features past the head's size are zeros.
template <class T, int kSize>
struct alignas(16) TokenRow {
  T features[kSize + 64 / sizeof(T)];
};

// A thread's two packs of one row, which are partners in a half-split rotation. The rows are the group's queries, then
// the key and the value.
template <class T, int kSize>
struct TokenPacks {
  static constexpr int N = kSize == 256 ? kPackSize<T> : 4, kLanes = kSize / (2 * N);
  using Words = Bits<N * sizeof(T)>;  // the compiler would handle halves one by one

  const DecodeAttentionParams& p;
  int gap;  // from the first pack to the second
  bool has_row, has_features[2], is_normed, rotates, writes_out, writes_cache;
  const T *source, *cos, *sin;
  T *staged, *out, *cache;
  Words packs[2], weights[2], cosines[2], sines[2];
  int position, slot;  // of the token in its row, and in `cache`

  // `writes` is true in one block for each group of heads.
  __device__ TokenPacks(const DecodeAttentionParams& p, const HeadGroup& heads, TokenRow<T, kSize>* rows, bool writes)
      : p(p) {
    const DecodeRotation& r = p.rotation;
    const int row = threadIdx.x / kLanes, rank = threadIdx.x % kLanes;
    const bool is_query = row<heads.count, is_value = row> heads.count;
    has_row = is_query || (p.token.position && row < heads.count + 2);
    is_normed = has_row && !is_value && r.normalizes, rotates = has_row && !is_value && 2 * N * rank < r.rotated;
    writes = writes && (is_query || heads.is_first_of_kv_head);
    writes_out = writes && !is_value && r.cos, writes_cache = writes && !is_query;

    const bool is_split = rotates && !r.interleaved;
    const int column = (is_split ? N : 2 * N) * rank, head = is_query ? heads.first + row : heads.kv_head;
    gap = is_split ? r.rotated / 2 : N;
    staged = rows[has_row ? row : 0].features + column;
    source = ready(heads.start<T>(is_query ? p.q : is_value ? p.token.v : p.token.k, head) + column);
    cache = ready(heads.start<T>(is_value ? p.v : p.k, head) + column);
    const int64_t out_row = int64_t(heads.batch) * (is_query ? p.heads : p.kv_heads) + head;
    out = ready(static_cast<T*>(is_query ? r.q_out : r.k_out) + out_row * p.head_size + column);
    cos = ready(static_cast<const T*>(r.cos) + heads.batch * r.table_stride + column);
    sin = ready(static_cast<const T*>(r.sin) + heads.batch * r.table_stride + column);
    const T* weight = static_cast<const T*>(is_query ? r.q_weight : r.k_weight);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      has_features[side] = has_row && column + side * gap < p.head_size;
      weights[side] = fetch(is_normed && weight && has_features[side], weight + column + side * gap);
    }
  }

  __device__ void load() {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      packs[side] = fetch(has_features[side], source + side * gap);
      cosines[side] = fetch(rotates, cos + side * gap), sines[side] = fetch(rotates, sin + side * gap);
    }
  }

  __device__ void aim_at_position() { slot = position = has_row && p.token.position ? int(*p.token.position) : -1; }

  // The token is the last of a row's `keys`, if the row has any.
  __device__ void aim_at_page(int keys, int64_t page) {
    position = p.token.position ? keys - 1 : -1, slot = unsigned(position) % kPageTokens;
    cache = in_page(cache, page), writes_cache = writes_cache && keys > 0;
  }

  // All threads of the block call it.
  __device__ void finish(int& shared_position) {
    if (threadIdx.x == 0) shared_position = position;
    if (p.rotation.cos) rotate();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (has_row) put(staged, side);
      if (writes_out && has_features[side]) put(out, side);
      if (writes_cache && has_features[side]) put(row_at(cache, p.k, slot), side);
    }
  }

 private:
  static __device__ Words fetch(bool wanted, const T* source) {
    return wanted ? *reinterpret_cast<const Words*>(source) : Words{};
  }
  static __device__ Floats<N> widened(Words words) { return widen(bit_cast<Pack<T, N>>(words)); }

  __device__ void put(T* target, int side) const { *reinterpret_cast<Words*>(target + side * gap) = packs[side]; }

  __device__ void rotate() {
    const DecodeRotation& r = p.rotation;
    Floats<N> x[2] = {widened(packs[0]), widened(packs[1])};
    if (r.normalizes) {
      float squares = 0.f;
      add_elements(squares, x[0] * x[0] + x[1] * x[1]);
      squares = Group<>{kLanes}.reduce_in_warp(squares, Sum{});
      const float inverse_rms = rsqrtf(squares * r.per_feature + r.eps);
      if (is_normed) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          x[side] = round_to(r.rounds_before_weight ? kDTypeOf<T> : DType::kFloat32, x[side] * inverse_rms);
          x[side] = x[side] * (widened(weights[side]) + r.weight_offset);
        }
      }
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Floats<N> turned;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const auto negated_if = [](bool is_first, float partner) { return is_first ? -partner : partner; };
        turned[i] = r.interleaved ? negated_if(i % 2 == 0, x[side][i ^ 1]) : negated_if(side == 0, x[1 - side][i]);
      }
      const Floats<N> result = rotates ? x[side] * widened(cosines[side]) + turned * widened(sines[side]) : x[side];
      if (has_features[side]) packs[side] = bit_cast<Words>(narrow<T>(result));
    }
  }
};

}  // namespace fastpatch
