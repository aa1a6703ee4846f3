// What every attention kernel shares: which tile a block owns, which key blocks it visits, and the softmax.
//
// mma.sync and wgmma lay out their accumulators alike. A warp holds 16 rows; lane 4g + t holds, of each 8 columns j,
// elements 4j..4j+3 = (g, 8j + 2t), (g, 8j + 2t + 1), (g + 8, 8j + 2t), (g + 8, 8j + 2t + 1).
#pragma once

#include "common/fast_math.cuh"
#include "common/group.cuh"
#include "kernels/attention/attention.h"

namespace fastpatch {

template <int kQueries>
struct QueryTile {
  int batch, head, kv_head, first_query;

  static unsigned count(const AttentionParams& p) { return grid_of(ceil_div(p.queries, kQueries) * p.heads * p.batch); }

  // A section is as many heads as share L2 without evicting each other's keys. In it, the longest tiles go first,
  // which leaves no multiprocessor waiting at the end. Those are the late ones if causal, and else a sparse head's
  // first.
  __device__ QueryTile(const AttentionParams& p, unsigned index) {
    const unsigned tiles = (p.queries + kQueries - 1) / kQueries, section = p.section_heads;
    const unsigned first_slab = index / (tiles * section) * section, within = index - first_slab * tiles;
    const unsigned slabs = min(section, unsigned(p.heads) * p.batch - first_slab), slab = first_slab + within % slabs;
    first_query = (p.causal ? tiles - 1 - within / slabs : within / slabs) * kQueries;
    head = slab % p.heads;
    batch = slab / p.heads;
    kv_head = head / (p.heads / p.kv_heads);
  }

  __device__ int queries(const AttentionParams& p) const { return p.queries; }
  __device__ int keys(const AttentionParams& p) const { return p.keys; }
};

template <class T>
__device__ T* head_start(const HeadArray& array, int batch, int head) {
  return static_cast<T*>(array.data) + batch * array.batch_stride + head * array.head_stride;
}

// Element i of an accumulator is at row lane_row() + 8 * half_of(i) and column lane_column() + column_of(i).
inline __device__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
inline __device__ int lane_column() { return threadIdx.x % 4 * 2; }
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// Four words make the A operand for 16 columns.
template <class T, int N>
__device__ void to_operand(const float (&values)[N], uint32_t (&operand)[N / 2]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) operand[i] = narrow_pair<T>(values[2 * i], values[2 * i + 1]);
}

// Stores this thread's share of one of its two rows, as the features of a token.
template <class T, int N>
__device__ void write_row(const float (&values)[N], int half, float scale, const HeadArray& array, int batch, int head,
                          int token, int head_size) {
  T* target = head_start<T>(array, batch, head) + token * array.token_stride + lane_column();
#pragma unroll
  for (int i = 2 * half; i < N; i += 4) {
    if (column_of(i) < head_size) store(target + column_of(i), narrow<T>(Floats<2>{values[i], values[i + 1]} * scale));
  }
}

inline __device__ const uint32_t* mask_ranges(const AttentionParams& p, int batch) {
  return p.mask ? p.mask + batch * mask_words(p.mask_rows, p.keys) : nullptr;
}

inline __device__ const uint32_t* mask_bits(const AttentionParams& p, int batch) {
  return p.mask ? mask_ranges(p, batch) + mask_header_words(p.mask_rows) : nullptr;
}

// In a row of the packed mask, bit 0 of the result is this key, and bit 2 the key eight places later.
inline __device__ uint32_t bits_from(const uint32_t* row, unsigned key) {
  return row[key / 128 * 4 + key % 8 / 2] >> (key % 128 / 8 * 2 + key % 2);
}

// The keys of one step: up to 64 from `first`, and any more from `second`.
struct KeySpan {
  int first, second;

  __device__ int key_at(int offset) const { return offset < kListKeys ? first + offset : second + offset - kListKeys; }
};

// The keys that a tile visits: all that it can see, or those of its list. Kernels know only `count` and span().
template <int kKeys, bool kListed>
struct KeyBlocks {
  int first, count;

  template <int kQueries>
  __device__ KeyBlocks(const AttentionParams& p, const QueryTile<kQueries>& tile) {
    int begin = 0, end = p.keys;
    if (const uint32_t* ranges = mask_ranges(p, tile.batch)) {
      const auto group_of = [&](int query) { return min(max(query, 0), p.mask_rows - 1) / kMaskGroup; };
      begin = p.keys, end = 0;
#pragma unroll
      for (int query = 0; query <= kQueries; query += kMaskGroup) {
        const uint32_t* range = ranges + 2 * group_of(tile.first_query + min(query, kQueries - 1));
        begin = min(begin, int(range[0])), end = max(end, int(range[1]));
      }
    }
    if (p.causal) end = min(end, tile.first_query + kQueries + p.keys - p.queries);
    first = begin / kKeys;
    count = end > begin ? (end + kKeys - 1) / kKeys - first : 0;
  }

  __device__ KeySpan span(int step) const { return {(first + step) * kKeys, (first + step) * kKeys + kListKeys}; }
};

template <int kKeys>
struct KeyBlocks<kKeys, true> {
  const int* entries;
  int listed, count, past_all_keys;

  template <int kQueries>
  __device__ KeyBlocks(const AttentionParams& p, const QueryTile<kQueries>& tile) {
    static_assert(kListQueries % kQueries == 0);
    const int tiles = (p.queries + kListQueries - 1) / kListQueries;
    const int* list = p.lists[(int64_t(tile.batch) * p.heads + tile.head) * tiles + tile.first_query / kListQueries];
    entries = list + BlockLists::kHeader, listed = list[0], count = (listed * kListKeys + kKeys - 1) / kKeys;
    past_all_keys = p.lists.room() * kListKeys;
  }

  __device__ KeySpan span(int step) const {
    if constexpr (kKeys <= kListKeys) return {entries[step * kKeys / kListKeys] * kListKeys + step * kKeys % kListKeys};
    const Pack<int, 2> pair = load<2>(entries + 2 * step);
    return {pair[0] * kListKeys, 2 * step + 1 < listed ? pair[1] * kListKeys : past_all_keys};
  }
};

// A head's bias in shared memory, in units of log2. Its ends are repeated, so that a lookup needs no clamp.
template <int kKeys>
struct BiasTable {
  static constexpr int kMargin = kKeys + 16;

  static __host__ __device__ int bytes(const AttentionParams& p) {
    return p.bias ? (2 * (p.bias_radius + kMargin) + 1) * 4 : 0;
  }

  static __device__ const float* centre(const float* table, const AttentionParams& p) {
    return p.bias ? table + p.bias_radius + kMargin : nullptr;
  }

  static __device__ const float* fill(float* table, const AttentionParams& p, int head, int thread, int threads) {
    if (!p.bias) return nullptr;
    const int radius = p.bias_radius, reach = radius + kMargin;
    for (int distance = thread - reach; distance <= reach; distance += threads) {
      const int index = head * (2 * radius + 1) + radius + max(-radius, min(distance, radius));
      table[reach + distance] = load_floats<1>(p.bias, index)[0] * kLog2E;
    }
    return centre(table, p);
  }
};

// This lane's bits for the first `count` keys of a block.
inline __device__ uint32_t bits_before(int count) {
  const unsigned own = max(count - lane_column(), 0);
  return __funnelshift_lc(~0u, 0u, own / 8 * 2 + min(own % 8, 2u));
}

// This lane's bits for the keys of a range, in a block that starts at key `first`.
inline __device__ uint32_t bits_within(KeyRange range, int first) {
  return bits_before(range.end - first) & ~bits_before(range.first - first);
}

// Hides the keys whose bits are not set from one of this thread's two rows.
template <int kScores>
__device__ void keep_scores(float (&scores)[kScores], int half, uint32_t seen) {
#pragma unroll
  for (int i = 0; i < kScores; ++i) {
    if (half_of(i) == half && !(seen >> (i / 4 * 2 + i % 2) & 1)) scores[i] = -INFINITY;
  }
}

// Which keys one warp's 16 queries see.
template <int kKeysOf, bool kListed>
struct KeyFilter {
  static constexpr int kKeys = kKeysOf, kScores = kKeys / 2;  // for each thread
  static constexpr bool kMayHaveBias = !kListed;
  // Two words of the mask: one for each of this thread's rows, or for each of a list's two blocks.
  using KeyBits = Pack<uint32_t, 2>;
  static constexpr bool kTwoBlocks = kListed && kKeys > kListKeys;

  const AttentionParams& p;
  const uint32_t* mask;  // its bits
  int first_query;       // of the warp

  template <int kQueries>
  __device__ KeyFilter(const AttentionParams& p, const QueryTile<kQueries>& tile, int warp)
      : p(p), mask(mask_bits(p, tile.batch)), first_query(tile.first_query + 16 * warp) {}

  __device__ int position() const { return first_query + p.keys - p.queries; }
  __device__ int queries() const { return p.queries; }
  __device__ int64_t first_log_sum(int batch, int head) const { return (int64_t(batch) * p.heads + head) * p.queries; }

  // Apart from hide_keys(), so that the load can be in flight beside the product.
  __device__ KeyBits load_key_bits(KeySpan span) const {
    KeyBits bits = {~0u, ~0u};
    if (!mask) return bits;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned row = kListed ? 0 : min(unsigned(first_query + lane_row() + 8 * i), p.mask_rows - 1);
      const unsigned key = kTwoBlocks && i ? span.second : span.first;
      if (!kListed || key < p.keys)
        bits[i] = mask[int64_t(row) * mask_row_words(p.keys) + key / 128 * 4 + threadIdx.x % 4];
    }
    return bits;
  }

  static __device__ uint32_t joined(uint32_t low, uint32_t high) { return __byte_perm(low, high, 0x5410); }

  // The mask, the ragged tail and the future. Most blocks have none of them.
  __device__ void hide_keys(float (&scores)[kScores], KeySpan span, KeyBits bits) const {
    const auto from = [](uint32_t word, unsigned key) { return word >> key % 128 / 4; };
    if constexpr (kTwoBlocks) {
      bits[0] = bits[1] = joined(from(bits[0], span.first), from(bits[1], span.second));
    } else if constexpr (kKeys < 128) {
      bits = {from(bits[0], span.first), from(bits[1], span.first)};
    }
    const int position = this->position(), last = span.key_at(kKeys - 1);
    const bool is_masked = __any_sync(~0u, ~(bits[0] & bits[1]) << (32 - kKeys / 4));
    if (!is_masked && last < p.keys && !(p.causal && last > position)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int end = p.causal ? min(p.keys, position + lane_row() + 8 * half + 1) : p.keys;
      const uint32_t present = bits_before(end - span.first);
      const uint32_t seen = bits[half] & (kTwoBlocks ? joined(present, bits_before(end - span.second)) : present);
      keep_scores(scores, half, seen);
    }
  }
};

// How a kernel finds its tiles, their blocks of keys and the keys that each query sees, in a batch of equal rows.
template <bool kIsListed>
struct BatchWalk {
  static constexpr bool kListed = kIsListed, kTexts = false;
  template <int kQueries>
  using Tile = QueryTile<kQueries>;
  template <int kKeys>
  using Blocks = KeyBlocks<kKeys, kListed>;
  template <int kKeys>
  using Filter = KeyFilter<kKeys, kListed>;
};
using DenseWalk = BatchWalk<false>;
using ListedWalk = BatchWalk<true>;

// The online softmax of one warp's 16 queries, in base 2.
template <class Filter>
struct Softmax : Filter {
  using Filter::first_query, Filter::kKeys, Filter::kScores, Filter::p;
  using typename Filter::KeyBits;

  const float* bias;  // at distance 0
  float maximum[2] = {-INFINITY, -INFINITY}, sum[2] = {}, correction[2] = {};

  // Turns raw scores into unnormalised probabilities, and sets the correction that earlier output needs.
  __device__ void update(float (&scores)[kScores], KeySpan span, const KeyBits& bits) {
    const int distance = span.first - this->position();  // at the block's corner
    float factor = p.scale * kLog2E, shift = 0.f;
    if (Filter::kMayHaveBias && bias) {
      // Away from the diagonal the bias is one number, which folds into the exponent for free.
      if (distance - 15 >= p.bias_radius) {
        shift = bias[p.bias_radius];
      } else if (distance + kKeys - 1 <= -p.bias_radius) {
        shift = bias[-p.bias_radius];
      } else {
        const float* mine = bias + distance + lane_column() - lane_row();
#pragma unroll
        for (int i = 0; i < kScores; ++i) scores[i] = fmaf(scores[i], factor, mine[column_of(i) - 8 * half_of(i)]);
        factor = 1.f;
      }
    }
    this->hide_keys(scores, span, bits);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half], odd = scores[2 * half + 1];
#pragma unroll
      for (int i = 4 + 2 * half; i < kScores; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float largest = Group<>{4}.reduce_in_warp(fmaxf(even, odd), [](float a, float b) { return fmaxf(a, b); });
      const float updated = fmaxf(maximum[half], fmaf(largest, factor, shift));
      const float anchor = updated == -INFINITY ? 0.f : updated;  // no key seen yet
      correction[half] = fast_exp2(maximum[half] - anchor);
      maximum[half] = updated;
      even = sum[half] * correction[half], odd = 0.f;
#pragma unroll
      for (int i = 2 * half; i < kScores; i += 4) {
        even += scores[i] = fast_exp2(fmaf(scores[i], factor, shift - anchor));
        odd += scores[i + 1] = fast_exp2(fmaf(scores[i + 1], factor, shift - anchor));
      }
      sum[half] = even + odd;
    }
  }

  template <int kOutputs>
  __device__ void correct(float (&out)[kOutputs]) const {
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) out[i] *= correction[half_of(i)];
  }

  // Writes the log-sum-exp of one of this thread's rows, and gives the factor that normalises its output.
  __device__ float finish(int half, int batch, int head) const {
    const float total = Group<>{4}.reduce_in_warp(sum[half], Sum{});
    if (const unsigned query = first_query + lane_row() + 8 * half; query < this->queries() && lane_column() == 0) {
      p.log_sum_exp[this->first_log_sum(batch, head) + query] = (maximum[half] + __log2f(total)) * (1.f / kLog2E);
    }
    return total == 0.f ? 0.f : fast_reciprocal(total);
  }

  template <class T, int kOutputs>
  __device__ void write(const float (&out)[kOutputs], int batch, int head, float scale = 1.f) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse = finish(half, batch, head) * scale;
      const int query = first_query + lane_row() + 8 * half;
      if (unsigned(query) < this->queries()) write_row<T>(out, half, inverse, p.out, batch, head, query, p.head_size);
    }
  }
};

// Calls visit(type tag, the head size rounded up to one that has a kernel).
template <class Params, class Visitor>
cudaError_t dispatch_attention(const Params& p, Visitor visit) {
  return dispatch_half(p.dtype, [&](auto tag) {
    return dispatch_value<64, 128, 256>(std::max(power_of_two_for(p.head_size, 512), 64),
                                        [&](auto head_size) { return visit(tag, head_size); });
  });
}

}  // namespace fastpatch
