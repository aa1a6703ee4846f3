// A router's operators from its logits to the chosen experts and their weights. ops/linear/routing.py specifies them.
#pragma once

#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostRowInstructions = 40;

// clang-format off
enum class RowOp : int {
  kCopy, kFill, kAdd, kMultiply, kDivide, kClamp, kNot, kFillWhere, kSigmoid,
  kLoad, kStore, kSoftmax, kSum, kTop, kGather, kScatter, kPrefetch,
};
// clang-format on

// A vector of floats in shared memory.
struct RowValues {
  int start, width;
};

struct alignas(16) RowInstruction {
  RowOp op;
  DType dtype;  // of `data`, or that the result is rounded to
  RowValues result, a, b;
  int segment;
  int pitch;             // from one row of `data` to the next, or in bytes from one expert to the next
  float a_step, b_step;  // how far an operand moves for each element of the result
  float low, high;
  void* data;
};

struct RoutingParams {
  RowInstruction instructions[kMostRowInstructions];
  int count, rows;
};

cudaError_t route(const RoutingParams& params, cudaStream_t stream);

}  // namespace fastpatch
