// The products of a few rows with the experts that they chose, which are read in place, and the steps after them.
//
// A pair is a row with one of its experts. Tensors are contiguous, and an untyped one has the half type of `x`.
#pragma once

#include "kernels/experts/stored_experts.h"

namespace fastpatch {

constexpr int kMostExpertPairs = 256;

// Adds up the pairs of each row.
struct WeightedSum {
  Array weights;         // [pairs]; null for no sum
  const void* residual;  // optional, [rows, outputs]
  void* total;           // the rounded sum plus the residual
};

struct ExpertParams {
  Array x;  // [pairs / repeats, inputs], starting on 16 bytes
  int pairs, slots, repeats;
  const int64_t* index;  // [rows, slots], with at most 64 rows. A pair that is out of range gets zeros.
  bool index_is_old;     // whether it and the weight may be read before the previous kernel has ended
  StoredExperts experts;
  Array bias;   // [experts, outputs], optional; never where a scale covers whole rows
  void* out;    // [pairs, outputs], or with a sum [rows, outputs]
  void* gated;  // [pairs, outputs / 2], for a multiple of 16 outputs; null for no gate
  ExpertGate gate;
  WeightedSum sum;       // never with a gate
  const char* upcoming;  // optional: the next product's experts, whose starts this one asks for in L2
  int upcoming_pitch;    // the bytes of one of those
};

cudaError_t expert_products(const ExpertParams& params, cudaStream_t stream);

}  // namespace fastpatch
