// Reads the nested lists in which Python describes a launch with many parts.
#pragma once

#include <tvm/ffi/container/array.h>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch {

using List = tvm::ffi::Array<tvm::ffi::Any>;

// Reads a list from Python in order. A tensor may be None.
class Fields {
 public:
  explicit Fields(const tvm::ffi::Any& list) : list(convert<List>(list)) {}

  template <class T>
  T next() {
    return convert<T>(list[index++]);
  }

  template <class Reader>
  auto next_tensor(Reader read) {
    const auto tensor = next<tvm::ffi::Optional<tvm::ffi::Tensor>>();
    if (!tensor.has_value()) return decltype(read(std::declval<Tensor>())){};
    const tvm::ffi::Tensor value = tensor.value();
    return read(Tensor(value));
  }

  template <class T = void>
  T* next_pointer() {
    return static_cast<T*>(next_tensor(data_of));
  }
  Array next_array() { return next_tensor(static_cast<Array (*)(Tensor)>(array)); }

 private:
  static void* data_of(Tensor x) { return pointer<void>(x); }

  List list;
  int index = 0;
};

}  // namespace fastpatch
