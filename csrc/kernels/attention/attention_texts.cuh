// How the attention kernels walk texts that are packed into one axis, where each query sees one range of keys.
//
// Every text is its own batch entry, whose index is its first token. So tiles never span two texts, and no value of one
// text enters a product of another's, where even a weight of zero would pass a NaN on.
#pragma once

#include "kernels/attention/attention_tile.cuh"

namespace fastpatch {

template <int kQueries>
struct TextTile {
  static_assert(kTextTile % kQueries == 0);
  static constexpr int kParts = kTextTile / kQueries;

  int batch, head, kv_head, first_query, length;

  static unsigned count(const AttentionParams& p) { return grid_of(int64_t(p.texts.count) * kParts * p.heads); }

  static __device__ const TextTileEntry& entry(const AttentionParams& p, unsigned index) {
    return p.texts.tiles[index / p.heads / kParts];
  }

  __device__ TextTile(const AttentionParams& p, unsigned index) {
    const TextTileEntry text = entry(p, index);
    batch = text.start, length = text.length;
    first_query = text.first_token + index / p.heads % kParts * kQueries;
    head = index % p.heads;
    kv_head = head / (p.heads / p.kv_heads);
  }

  __device__ int queries(const AttentionParams&) const { return length; }
  __device__ int keys(const AttentionParams&) const { return length; }

  // Asks L1 for the ranges that a warp's filter will read.
  __device__ void prefetch_ranges(const AttentionParams& p, int warp) const {
    const int query = min(first_query + 16 * warp + int(threadIdx.x % 16), length - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(p.texts.ranges + batch + query));
  }

  // Counted from the text's start. A query past its end gets the last one's.
  __device__ KeyRange range_of(const AttentionParams& p, int query) const {
    const KeyRange range = p.texts.ranges[batch + min(query, length - 1)];
    return {range.first - batch, range.end - batch};
  }
};

// Blocks start on a multiple of 16 keys, as dropout's masks do. Past the text's end, loads give zeros.
template <int kKeys>
struct TextBlocks {
  int first_key, count;

  template <int kQueries>
  __device__ TextBlocks(const AttentionParams& p, const TextTile<kQueries>& tile) {
    const int end = tile.range_of(p, tile.first_query + kQueries - 1).end;
    first_key = tile.range_of(p, tile.first_query).first & ~15;
    count = tile.first_query < tile.length ? (end - first_key + kKeys - 1) / kKeys : 0;
  }

  __device__ KeySpan span(int step) const { return {first_key + step * kKeys, first_key + step * kKeys + kListKeys}; }
};

// Which keys one warp's 16 queries see.
template <int kKeysOf>
struct RangeFilter {
  static constexpr int kKeys = kKeysOf, kScores = kKeys / 2;
  static constexpr bool kMayHaveBias = false;
  struct KeyBits {};

  const AttentionParams& p;
  int first_query, length;
  KeyRange ranges[2];  // of this thread's rows

  template <int kQueries>
  __device__ RangeFilter(const AttentionParams& p, const TextTile<kQueries>& tile, int warp)
      : p(p),
        first_query(tile.first_query + 16 * warp),
        length(tile.length),
        ranges{tile.range_of(p, first_query + lane_row()), tile.range_of(p, first_query + lane_row() + 8)} {}

  __device__ int position() const { return first_query; }
  __device__ int queries() const { return length; }
  __device__ int64_t first_log_sum(int batch, int head) const { return int64_t(head) * p.queries + batch; }
  __device__ KeyBits load_key_bits(KeySpan) const { return {}; }

  __device__ void hide_keys(float (&scores)[kScores], KeySpan span, KeyBits) const {
    if (!__any_sync(~0u, ranges[1].first > span.first || ranges[0].end < span.first + kKeys)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) keep_scores(scores, half, bits_within(ranges[half], span.first));
  }
};

// The counterpart of BatchWalk.
struct TextWalk {
  static constexpr bool kListed = false, kTexts = true;
  template <int kQueries>
  using Tile = TextTile<kQueries>;
  template <int kKeys>
  using Blocks = TextBlocks<kKeys>;
  template <int kKeys>
  using Filter = RangeFilter<kKeys>;
};

}  // namespace fastpatch
