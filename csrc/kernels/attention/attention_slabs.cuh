// How the Hopper attention kernels bring tokens into shared memory, and write their results out.
#pragma once

#include "common/tensor_map.cuh"
#include "kernels/attention/attention_texts.cuh"

namespace fastpatch {

constexpr int kTextRows = 1 << 30;

// The copy engine gives zeros past the end of an axis, and a text needs those past its own end. So texts are described
// as a batch whose entry i holds the kTextRows rows before token i. No row before the array's start is ever asked for.
//
// The description must still begin at the array, as the engine faults if its first address is not mapped. So a last
// axis, always read at kTextRows, goes back those rows: its stride is such that the address wraps around 2^64.
inline bool describe_tokens(CUtensorMap& map, const HeadArray& array, const AttentionParams& p, int heads, int tokens,
                            int box_rows) {
  if (!p.texts.count) return describe(map, array, p.batch, heads, tokens, p.head_size, box_rows);
  const cuuint64_t token = stride_bytes(array.token_stride);
  const cuuint64_t sizes[] = {cuuint64_t(p.head_size), kTextRows, cuuint64_t(heads), cuuint64_t(tokens) + 1,
                              kTextRows + 1};
  const cuuint64_t strides[] = {token, stride_bytes(array.head_stride), token, (cuuint64_t(1) << 34) - token};
  return describe_axes(map, array.data, sizes, strides, box_rows);
}

// Where a batch entry or a text starts, in the coordinates of describe_tokens().
struct Origin {
  int row, batch;
  bool is_text;
};

inline __device__ Origin origin_of(bool is_text, int batch, int length) {
  return is_text ? Origin{kTextRows - length, batch + length, true} : Origin{0, batch, false};
}

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Like copy_box(), from the five axes of texts.
inline __device__ void copy_text_box(void* target, const CUtensorMap& map, TransactionBarrier& done, int x, int y,
                                     int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w), "r"(kTextRows)
      : "memory");
}

// Copies one box of tokens, starting at `from`, to the rows of each slab from `into` on.
template <int kSlabs, int kSlabBytes>
__device__ void fetch_rows(char (&slabs)[kSlabs][kSlabBytes], int into, const CUtensorMap& map,
                           TransactionBarrier& full, Origin origin, int from, int head) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    char* const target = slabs[slab] + into * kSlabRowBytes;
    if (origin.is_text) {
      copy_text_box(target, map, full, slab * kSlabColumns, origin.row + from, head, origin.batch);
    } else {
      copy_box(target, map, full, slab * kSlabColumns, from, head, origin.batch);
    }
  }
}

// Where a warp's 16 rows go. Only tokens from 0 up to `length`, and features up to `features`, are written.
template <class T>
struct WarpRows {
  T* start;  // of token 0
  int64_t token_stride;
  int first, length, features;
};

// A lane holds four bytes here and there of a row. Through `outgoing`, eight rows of a slab at a time, the warp
// writes whole lines instead. Each of a thread's two rows is multiplied by factor_of(half).
template <class T, int kValues, class Factor>
__device__ void write_lines(const WarpRows<T>& rows, const float (&values)[kValues], char* outgoing, Factor factor_of) {
  const int lane = threadIdx.x % kWarpSize, column = lane % 8 * 8;
  const auto pack_at = [&](int row, int pack) { return outgoing + row * kSlabRowBytes + (pack ^ row) * 16; };
  T* const start = rows.start + (rows.first + lane / 8) * rows.token_stride + column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float factor = factor_of(half);
#pragma unroll
    for (int slab = 0; slab < 2 * kValues; slab += kSlabColumns) {
#pragma unroll
      for (int pack = 0; pack < 8; pack += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = values + slab / 2 + 4 * (pack + i) + 2 * half;
          words[i] = slab + 8 * pack < 2 * kValues ? narrow_pair<T>(pair[0] * factor, pair[1] * factor) : 0;
        }
        store_matrices(pack_at(lane % 8, pack + lane / 8), words);
      }
      __syncwarp();
      Pack<T, 8> packs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) packs[i] = load<8>(reinterpret_cast<T*>(pack_at(4 * i + lane / 8, lane % 8)));
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = 8 * half + 4 * i;
        if (unsigned(rows.first + row + lane / 8) < rows.length && slab + column < rows.features)
          store(start + row * rows.token_stride + slab, packs[i]);
      }
    }
  }
}

#endif

}  // namespace fastpatch
