// Runs short scalar programs, each once for every element of its output. ops/pointwise/program.py specifies them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace fastpatch {

constexpr int kMostPrograms = 24, kMostInstructions = 224;  // a launch's arguments may take 4 KB

// clang-format off
enum class Opcode : uint8_t {
  kElement, kLoad, kStore, kCheck, kCoordinate, kMultiplyAdd, kCopy, kSelect, kToFloat, kToInteger,
  kAdd, kSubtract, kMultiply, kDivide, kMinimum, kMaximum, kLess, kLessEqual, kEqual, kAnd, kOr, kXor,
  kExp, kLog, kLog1p, kSin, kCos, kTanh, kRsqrt,
};
// clang-format on

enum class ScalarType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt64, kBool };

// Its result is the register of its own index. A register holds an int64, or the bits of a float.
struct alignas(16) Instruction {
  static constexpr uint8_t kConstant = 255;  // as an operand

  Opcode opcode;
  ScalarType type;  // of the result, or of what is compared
  uint8_t operands[3];
  int64_t constant;
};

struct ProgramSpan {
  int first, length, elements;
};

struct InterpretParams {
  Instruction instructions[kMostInstructions];
  ProgramSpan programs[kMostPrograms];
  int count;
};

cudaError_t interpret(const InterpretParams& params, cudaStream_t stream);

}  // namespace fastpatch
