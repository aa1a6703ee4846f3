// A linear layer's weight, as ops/linear/weights.py describes it.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

enum class WeightFormat : int {
  kPlain,
  kTransposed,  // [inputs, outputs], with an even number of outputs
  kSigned,      // int8. This and the rest are packed, and need a half type.
  kOffset,      // a byte, less 128
  kE4m3,
  kHighFirst,  // two indices into a code, the earlier weight's in the high bits
  kLowFirst,
};

// What a stored byte means. The weights of a launch share it.
struct Element {
  WeightFormat format;
  float code[16];

  __host__ __device__ int bits() const {
    return format >= WeightFormat::kHighFirst ? 4 : format >= WeightFormat::kSigned ? 8 : 16;
  }
};

enum class ScaleFormat : int {
  kFloat,   // scales[block]
  kPower,   // 2 ^ (scale_bytes[block] - 127)
  kNested,  // nested_code[scale_bytes[block]] * scales[block / 256] + *nested_offset
};

// A packed weight is (its element - its block's zero point) * its block's scale * factor.
struct PackedWeight {
  static constexpr int kWholeRow = 30;

  const void* data;  // [outputs, inputs], contiguous, with rows that start on 16 bytes
  int pitch;         // from one row of scales to the next; in weights if flat; from one input to the next if transposed
  int skipped;       // the outputs before `data` that the scales and zero points cover
  int block_height;  // zero if the blocks are runs of the flattened matrix
  int width_shift;   // a block has 1 << width_shift inputs: 32 or more, or kWholeRow
  ScaleFormat scale_format;
  Array scales;
  const uint8_t* scale_bytes;
  const float *nested_code, *nested_offset;
  const uint32_t* zeros;  // optional: [outputs / 8, blocks across], in nibbles that are 8 too high
  int zero_pitch, zero_stride;
  float factor;

  // Whether each 64 inputs of a row have one scale. Otherwise each 32 do.
  __host__ __device__ bool has_wide_blocks() const { return width_shift > 5 && (block_height || pitch % 64 == 0); }
};

}  // namespace fastpatch
