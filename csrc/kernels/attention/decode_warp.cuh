// One warp's running softmax over tiles of keys: on tensor cores for the half types, and in plain fp32 for fp32.
#pragma once

#include "common/fast_math.cuh"
#include "common/mma.cuh"
#include "kernels/attention/decode_token.cuh"

namespace fastpatch {

// What to subtract from scores, given their maximum. With no key in sight, all weights come out as zero.
inline __device__ float shift_for(float maximum) { return maximum == -INFINITY ? 0.f : maximum; }

inline __device__ float fast_exp(float x) { return fast_exp2(x * kLog2E); }

struct Larger {  // a NaN score spreads through the total instead
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A warp's result for one head. The sums and their total weight are relative to exp(maximum).
template <int kSize>
struct WarpResult {
  Floats<4> sums[kSize / 4];
  float maximum, total;
};

// The running softmax of one head, in a lane that weighs four keys of each tile.
struct RunningSoftmax {
  float maximum = -INFINITY, total = 0.f;

  // Turns the products with keys first + own_key(j) into weights, and returns the factor for earlier sums.
  template <class T, class OwnKey>
  __device__ float weigh(const DecodeAttentionParams& p, const HeadGroup& heads, int head, Floats<4>& scores, int first,
                         uint32_t visible, OwnKey own_key, const Group<>& sharers) {
    scores = scores * p.scale;
    if (p.softcap) {
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[j] = p.softcap * tanhf(__fdividef(scores[j], p.softcap));
    }
    if (p.bias.data) {
      const T* biases = heads.start<T>(p.bias, heads.first + head);
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[j] += float(biases[min(first + own_key(j), p.keys - 1)]);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[j] = visible >> own_key(j) & 1 ? scores[j] : -INFINITY;
    const float earlier = maximum, own = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
    maximum = fmaxf(maximum, sharers.reduce_in_warp(own, Larger{}));
    const float shift = shift_for(maximum), fading = fast_exp(earlier - shift);
    total *= fading;
#pragma unroll
    for (int j = 0; j < 4; ++j) total += scores[j] = fast_exp(scores[j] - shift);
    return fading;
  }
};

// Lane 4g + t weighs keys for head g, and sums dimensions 8g to 8g + 7 of each slice for heads 2t and 2t + 1. Operands
// go from global memory straight into fragments, 16 bytes at a time, which permutes the dimensions alike in q and k.
template <class T, int kSize>
struct DecodeWarp {
  static constexpr int kHeads = 8;  // the upper rows of one mma
  static constexpr int kKeys = 16, kSlice = 64, kMostWarps = kSize == 256 ? 8 : 16;
  using Words = Pack<uint32_t, 4>;
  using Row = TokenRow<T, kSize>;

  const DecodeAttentionParams& p;
  const HeadGroup& heads;
  const int g = threadIdx.x % kWarpSize / 4, t = threadIdx.x % 4;
  Words keys[2][kSize / 32], values[4][kSize / kSlice];
  RunningSoftmax softmax;
  Floats<4> sums[kSize / kSlice][4];  // two dimensions of two heads

  __device__ DecodeWarp(const DecodeAttentionParams& p, const HeadGroup& heads) : p(p), heads(heads) {}

  __device__ int own_key(int j) const { return j / 2 * 8 + 2 * t + j % 2; }

  __device__ void start(const T* sinks) {
    if (sinks && g < heads.count) softmax = {float(sinks[g]), float(t == 0)};
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) sums[i / 4][i % 4] = {};
  }

  // `visible` has a bit for each key from `first`. Hidden ones become zeros.
  __device__ void load(const T* k, const T* v, int first, uint32_t visible) {
    const auto fetch = [&](int key, const T* row, int dimension) {
      return bit_cast<Words>(load_if<8>(visible >> key & 1 && dimension < p.head_size, row + dimension));
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = 8 * half + g;
#pragma unroll
      for (int i = 0; i < kSize / 32; ++i) keys[half][i] = fetch(key, row_at(k, p.k, first + key), 32 * i + 8 * t);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = own_key(j);
#pragma unroll
      for (int i = 0; i < kSize / kSlice; ++i) {
        values[j][i] = fetch(key, row_at(v, p.v, first + key), kSlice * i + 8 * g);
      }
    }
  }

  __device__ void replace(int key, const Row& k, const Row& v) {
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (key == 8 * half + g) keys[half][i] = words_of(k, 32 * i + 8 * t);
      }
    }
#pragma unroll
    for (int i = 0; i < kSize / kSlice; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (key == own_key(j)) values[j][i] = words_of(v, kSlice * i + 8 * g);
      }
    }
  }

  __device__ void attend(const Row* queries, int first, uint32_t visible) {
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      const Words query = words_of(queries[min(g, heads.count - 1)], 32 * i + 8 * t);
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const uint32_t upper_rows[4] = {query[word], 0, query[word + 1], 0};
        mma<T>(products[0], upper_rows, &keys[0][i][word]), mma<T>(products[1], upper_rows, &keys[1][i][word]);
      }
    }
    Floats<4> scores = {products[0][0], products[0][1], products[1][0], products[1][1]};
    const float fading = softmax.weigh<T>(
        p, heads, min(g, heads.count - 1), scores, first, visible, [&](int j) { return own_key(j); }, Group<>{4});
    const float fadings[2] = {from_lane(fading, 8 * t), from_lane(fading, 8 * t + 4)};

    const uint32_t weights[2] = {narrow_pair<T>(scores[0], scores[1]), narrow_pair<T>(scores[2], scores[3])};
#pragma unroll
    for (int i = 0; i < kSize / kSlice; ++i) {
#pragma unroll
      for (int d = 0; d < 4; ++d) {
        const auto of_two_keys = [&](int j, int is_odd) {
          return __byte_perm(values[j][i][d], values[j + 1][i][d], is_odd ? 0x7632 : 0x5410);
        };
        const uint32_t transposed[4] = {of_two_keys(0, 0), of_two_keys(0, 1), of_two_keys(2, 0), of_two_keys(2, 1)};
        sums[i][d] = sums[i][d] * Floats<4>{fadings[0], fadings[1], fadings[0], fadings[1]};
        mma<T>(sums[i][d].values, transposed, weights);
      }
    }
  }

  // `results` has one for each head.
  __device__ void publish(WarpResult<kSize>* results) const {
    const float total = Group<>{4}.reduce_in_warp(softmax.total, Sum{});
    if (t == 0 && g < heads.count) results[g].maximum = softmax.maximum, results[g].total = total;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (2 * t + odd >= heads.count) break;
#pragma unroll
      for (int i = 0; i < kSize / 32; ++i) {
        const Floats<4>&low = sums[i / 2][i % 2 * 2], &high = sums[i / 2][i % 2 * 2 + 1];
        results[2 * t + odd].sums[i / 2 * 16 + 2 * g + i % 2] = {low[odd], low[2 + odd], high[odd], high[2 + odd]};
      }
    }
  }

 private:
  static __device__ Words words_of(const Row& row, int dimension) {
    return bit_cast<Words>(fastpatch::load<8>(row.features + dimension));
  }
};

// Tensor cores would round fp32 operands. A team of lanes takes four keys, and each lane two packs of each.
template <int kSize>
struct DecodeWarp<float, kSize> {
  static constexpr int kLanes = kSize / 8, kTeams = kWarpSize / kLanes;
  static constexpr int kHeads = 2, kKeys = 4 * kTeams, kMostWarps = 12;
  using Row = TokenRow<float, kSize>;

  const DecodeAttentionParams& p;
  const HeadGroup& heads;
  const int team = threadIdx.x % kWarpSize / kLanes, rank = threadIdx.x % kLanes;
  Floats<4> keys[4][2], values[4][2], sums[kHeads][2];
  RunningSoftmax softmax[kHeads];

  __device__ DecodeWarp(const DecodeAttentionParams& p, const HeadGroup& heads) : p(p), heads(heads) {}

  __device__ int column(int side) const { return 4 * (rank + side * kLanes); }

  __device__ void start(const float* sinks) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (sinks && head < heads.count) softmax[head] = {sinks[head], float(team == 0)};
      sums[head][0] = sums[head][1] = {};
    }
  }

  __device__ void load(const float* k, const float* v, int first, uint32_t visible) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = first + 4 * team + j;
      const bool is_visible = visible >> (4 * team + j) & 1;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const bool exists = is_visible && column(side) < p.head_size;
        keys[j][side] = load_if<4>(exists, row_at(k, p.k, key) + column(side));
        values[j][side] = load_if<4>(exists, row_at(v, p.v, key) + column(side));
      }
    }
  }

  __device__ void replace(int key, const Row& k, const Row& v) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (key == 4 * team + j) keys[j][side] = pack_of(k, side), values[j][side] = pack_of(v, side);
      }
    }
  }

  __device__ void attend(const Row* queries, int first, uint32_t visible) {
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head >= heads.count) break;
      const Floats<4> query[2] = {pack_of(queries[head], 0), pack_of(queries[head], 1)};
      Floats<4> scores = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) add_elements(scores[j], query[0] * keys[j][0] + query[1] * keys[j][1]);
      scores = Group<>{kLanes}.reduce_in_warp(scores, Sum{});
      const float fading = softmax[head].template weigh<float>(
          p, heads, head, scores, first, visible, [&](int j) { return 4 * team + j; }, Group<>{kTeams, kLanes});
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        sums[head][side] = sums[head][side] * fading;
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[head][side] = sums[head][side] + values[j][side] * scores[j];
      }
    }
  }

  __device__ void publish(WarpResult<kSize>* results) const {
    const Group<> teams{kTeams, kLanes};
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      if (head >= heads.count) break;
      const float total = teams.reduce_in_warp(softmax[head].total, Sum{});
      if (team + rank == 0) results[head].maximum = softmax[head].maximum, results[head].total = total;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const Floats<4> sum = teams.reduce_in_warp(sums[head][side], Sum{});
        if (team == 0) results[head].sums[column(side) / 4] = sum;
      }
    }
  }

 private:
  __device__ Floats<4> pack_of(const Row& row, int side) const {
    return fastpatch::load<4>(row.features + column(side));
  }
};

}  // namespace fastpatch
