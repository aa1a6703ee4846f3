// Reads a weight's description, as ops/linear/weights.py spells it.
#pragma once

#include "bindings/fields.h"
#include "kernels/linear/weights.h"

namespace fastpatch {

inline Element element_of(int format, List code) {
  Element element = {WeightFormat(format)};
  TVM_FFI_ICHECK_LE(code.size(), 16);
  for (size_t i = 0; i < code.size(); ++i) element.code[i] = convert<float>(code[i]);
  return element;
}

inline Element next_element(Fields& f) {
  const int format = f.next<int>();
  return element_of(format, f.next<List>());
}

inline PackedWeight next_weight(Fields& f) {
  return {f.next_pointer(),
          f.next<int>(),
          f.next<int>(),
          f.next<int>(),
          f.next<int>(),
          ScaleFormat(f.next<int>()),
          f.next_array(),
          f.next_pointer<uint8_t>(),
          f.next_pointer<float>(),
          f.next_pointer<float>(),
          f.next_pointer<uint32_t>(),
          f.next<int>(),
          f.next<int>(),
          f.next<float>()};
}

}  // namespace fastpatch
