// Experts on any number of tokens. A slot is one choice of an expert by a token.
//
// Slots are sorted by expert, and a sorted matrix has a row for each in that order. The rows of tokens are never
// copied to that order: products read and write them through it. Tensors are contiguous and start on 16 bytes, widths
// are multiples of 8, and an untyped tensor has the half type of the others.
#pragma once

#include "kernels/experts/stored_experts.h"

namespace fastpatch {

// Each expert has a group. A last one has the slots whose expert is out of range, and its weights count as zeros.
struct SlotGroups {
  int* order;   // [slots]: the slot of each sorted row
  int* starts;  // [experts + 2]: each group's first sorted row, and then the number of slots
  int slots, slots_per_token, experts;
};

// The slots of a group keep their order.
cudaError_t sort_slots(const int64_t* index, const SlotGroups& groups, cudaStream_t stream);

// Adds up the rows of each token's slots: [tokens, slots_per_token, width] to [tokens, width].
cudaError_t add_slots(Array rows, void* out, int tokens, int slots_per_token, int width, cudaStream_t stream);

// activation(gate) * up * the slot's routing weight, where gate and up are the halves of a sorted row.
struct WeightedGate {
  Array weights;  // [slots]; null for no gate
  Activation activation;
};

struct GateParams {
  Array product;  // sorted, [slots, 2 * width]
  const int* order;
  int slots, width;
  WeightedGate gate;
  const void* grad;    // of the gate's result; null in the forward pass
  void* out;           // the result, [slots, width], or with `grad` the product's gradient
  void* grad_weights;  // with `grad`: like the weights
};

cudaError_t weighted_gate(const GateParams& params, cudaStream_t stream);

struct SlotRows {
  void* data;
  int width;
  bool of_tokens;  // whether there is a row for each token, or else a sorted one for each slot
};

// Hopper only. With a `weight`, each slot's row of `x` times its expert's matrix. Rows of tokens give sorted rows, and
// sorted rows give a row for each slot in its first order.
// Without one, the sum over each expert's slots of the outer products of `x` and `y`: [experts, x.width, y.width].
struct GroupedParams {
  SlotGroups groups;
  DType dtype;
  SlotRows x, y;
  void* weight;  // [experts, outputs, x.width], or transposed [experts, x.width, outputs]
  bool transposed;
  const void* bias;  // optional, [experts, outputs]
  WeightedGate gate;
  void* out;
  int columns;        // of `out`: the outputs, or half as many with a gate, or y.width
  unsigned* tickets;  // one word of scratch memory
};

cudaError_t grouped_products(const GroupedParams& params, cudaStream_t stream);

// The product with a weight in any format, on compute capability 8.0 and later. Each slot's row gets its bias, goes
// through the gate, and is multiplied by its routing weight. All three are optional.
struct TiledParams {
  SlotGroups groups;
  Array x;
  bool of_tokens;
  StoredExperts experts;
  Array bias, weights;
  bool has_gate;  // for a multiple of 16 outputs
  ExpertGate gate;
  void* out;
};

// With `is_for_hopper`, packed weights run on larger tiles and on warpgroup products.
cudaError_t tiled_products(const TiledParams& params, bool is_for_hopper, cudaStream_t stream);

}  // namespace fastpatch
