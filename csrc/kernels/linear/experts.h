// The products of a few rows with the experts that they chose, which are read in place, and the steps after them.
//
// A pair is a row with one of its experts. Tensors are contiguous, and an untyped one has the half type of `x`.
#pragma once

#include "common/activation.h"
#include "common/dtype.h"

namespace fastpatch {

constexpr int kMostExpertPairs = 256;

// min(activation(min(gate, limit)), activated_limit) * (clamp(up, low, high) + offset), of the rounded product.
struct ExpertGate {
  void* out;         // [pairs, outputs / 2]; null for no gate
  bool interleaved;  // whether gate and up are the even and odd columns, or else the two halves
  Activation activation;
  float sharpness;  // kSilu is x * sigmoid(sharpness * x)
  float limit, activated_limit, low, high, offset;
};

// Adds up the pairs of each row.
struct WeightedSum {
  Array weights;         // [pairs]; null for no sum
  const void* residual;  // optional, [rows, outputs]
  void* total;           // the rounded sum plus the residual
};

struct ExpertParams {
  Array x;  // [pairs / repeats, inputs], starting on 16 bytes
  int pairs, slots, repeats;
  const int64_t* index;  // [rows, slots], with at most 16 rows. A pair that is out of range gets zeros.
  bool index_is_old;     // whether it and the weight may be read before the previous kernel has ended
  const void* weight;    // [experts, outputs, inputs], or transposed [experts, inputs, outputs], starting on 16 bytes
  bool transposed;
  int experts, inputs, outputs;  // the last two are multiples of 8, and with a gate `outputs` is one of 16
  const void* bias;              // [experts, outputs], optional
  void* out;                     // [pairs, outputs], or with a sum [rows, outputs]
  ExpertGate gate;
  WeightedSum sum;       // never with a gate
  const char* upcoming;  // optional: the next product's experts, whose starts this one asks for in L2
  int upcoming_pitch;    // the bytes of one of those
};

cudaError_t expert_products(const ExpertParams& params, cudaStream_t stream);

}  // namespace fastpatch
