// Reads the experts' weight and their gate, as ops/experts/weights.py and ops/linear/experts.py spell them.
#pragma once

#include "bindings/weights.h"
#include "kernels/experts/stored_experts.h"

namespace fastpatch {

inline StoredExperts next_experts(Fields& f) {
  return {next_element(f), next_weight(f), f.next<int>(), f.next<int>(), f.next<int>()};
}

inline ExpertGate next_gate(Fields& outer) {
  Fields f(outer.next<List>());
  return {f.next<bool>(),  Activation(f.next<int>()), f.next<float>(), f.next<float>(),
          f.next<float>(), f.next<float>(),           f.next<float>(), f.next<float>()};
}

}  // namespace fastpatch
