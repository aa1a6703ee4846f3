#include <cassert>

#include "common/launch.cuh"
#include "kernels/pointwise/interpret.h"

namespace fastpatch {
namespace {

constexpr int kThreads = 64;

__device__ float as_float(int64_t bits) { return __int_as_float(int(bits)); }

__device__ int64_t rounded(float value, ScalarType type) {
  if (type == ScalarType::kFloat16) value = __half2float(__float2half_rn(value));
  if (type == ScalarType::kBFloat16) value = __bfloat162float(__float2bfloat16_rn(value));
  return __float_as_int(value);
}

__device__ int64_t read(int64_t address, int64_t index, ScalarType type) {
  if (type == ScalarType::kInt64) return reinterpret_cast<const int64_t*>(address)[index];
  if (type == ScalarType::kBool) return reinterpret_cast<const uint8_t*>(address)[index] != 0;
  if (type == ScalarType::kFloat32) return reinterpret_cast<const int*>(address)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(address)[index];
  return type == ScalarType::kBFloat16 ? uint32_t(bits) << 16 : __float_as_uint(__half2float(__ushort_as_half(bits)));
}

__device__ void write(int64_t address, int index, ScalarType type, int64_t value) {
  if (type == ScalarType::kInt64) {
    reinterpret_cast<int64_t*>(address)[index] = value;
  } else if (type == ScalarType::kBool) {
    reinterpret_cast<uint8_t*>(address)[index] = value;
  } else if (type == ScalarType::kFloat32) {
    reinterpret_cast<int*>(address)[index] = value;
  } else if (type == ScalarType::kFloat16) {
    reinterpret_cast<__half*>(address)[index] = __float2half_rn(as_float(value));
  } else {
    reinterpret_cast<__nv_bfloat16*>(address)[index] = __float2bfloat16_rn(as_float(value));
  }
}

// The functions are those of torch's own kernels, so that results have the same bits.
__device__ int64_t execute(const Instruction& instruction, int element, int64_t a, int64_t b, int64_t c) {
  const int64_t constant = instruction.constant;
  const ScalarType type = instruction.type;
  const bool is_float = type < ScalarType::kInt64;
  const float x = as_float(a), y = as_float(b);
  float result;
  // clang-format off
  switch (instruction.opcode) {
    case Opcode::kElement: return element;
    case Opcode::kLoad: return read(constant, a, type);
    case Opcode::kStore: write(constant, element, type, a); return 0;
    case Opcode::kCheck: assert(a >= 0 && a < constant && "index out of range"); return a;
    case Opcode::kCoordinate: return uint32_t(a) / uint32_t(constant >> 32) % uint32_t(constant);
    case Opcode::kMultiplyAdd: return a * constant + b;
    case Opcode::kSelect: return a ? b : c;
    case Opcode::kToInteger: return int64_t(x);
    case Opcode::kLess: return is_float ? x < y : a < b;
    case Opcode::kLessEqual: return is_float ? x <= y : a <= b;
    case Opcode::kEqual: return is_float ? x == y : a == b;
    case Opcode::kAnd: return a & b;
    case Opcode::kOr: return a | b;
    case Opcode::kXor: return a ^ b;
    case Opcode::kMinimum: return (is_float ? x < y || x != x : a < b) ? a : b;
    case Opcode::kMaximum: return (is_float ? x > y || x != x : a > b) ? a : b;
    case Opcode::kCopy: if (!is_float) return a; result = x; break;
    case Opcode::kAdd: if (!is_float) return uint64_t(a) + b; result = x + y; break;
    case Opcode::kSubtract: if (!is_float) return uint64_t(a) - b; result = x - y; break;
    case Opcode::kMultiply: if (!is_float) return uint64_t(a) * b; result = x * y; break;
    case Opcode::kToFloat: result = float(a); break;
    case Opcode::kDivide: result = x / y; break;
    case Opcode::kExp: result = expf(x); break;
    case Opcode::kLog: result = logf(x); break;
    case Opcode::kLog1p: result = log1pf(x); break;
    case Opcode::kSin: result = sinf(x); break;
    case Opcode::kCos: result = cosf(x); break;
    case Opcode::kTanh: result = tanhf(x); break;
    default: result = rsqrtf(x);
  }
  // clang-format on
  return rounded(result, type);
}

// A block runs one program on 64 of its elements. No thread reads another's registers.
__global__ void __launch_bounds__(kThreads) interpret_kernel(const __grid_constant__ InterpretParams p) {
  extern __shared__ Instruction code[];
  int index = 0, block = blockIdx.x;
  for (int blocks; block >= (blocks = (p.programs[index].elements + kThreads - 1) / kThreads); ++index) block -= blocks;
  const ProgramSpan program = p.programs[index];
  for (int i = threadIdx.x; i < program.length; i += kThreads) code[i] = p.instructions[program.first + i];
  __syncthreads();
  await_earlier_kernels();

  const int element = block * kThreads + threadIdx.x;
  if (element >= program.elements) return;
  int64_t* registers = reinterpret_cast<int64_t*>(code + program.length) + threadIdx.x;
#pragma unroll 1
  for (int i = 0; i < program.length; ++i) {
    const Instruction instruction = code[i];
    const auto operand = [&](int k) {
      const int source = instruction.operands[k];
      return source == Instruction::kConstant ? instruction.constant : registers[source * kThreads];
    };
    registers[i * kThreads] = execute(instruction, element, operand(0), operand(1), operand(2));
  }
}

}  // namespace

cudaError_t interpret(const InterpretParams& p, cudaStream_t stream) {
  int64_t blocks = 0;
  int longest = 0;
  for (int i = 0; i < p.count; ++i) {
    blocks += ceil_div(p.programs[i].elements, kThreads);
    longest = std::max(longest, p.programs[i].length);
  }
  const size_t bytes = longest * (sizeof(Instruction) + kThreads * sizeof(int64_t));
  return launch_early_with_shared(interpret_kernel, grid_of(blocks), kThreads, bytes, stream, p);
}

}  // namespace fastpatch
