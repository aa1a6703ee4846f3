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
  // Or a call's own arguments, which are the only tensors that a launch list can replace.
  explicit Fields(const tvm::ffi::AnyView* arguments, int count) : arguments(arguments), count(count) {}

  template <class T>
  T next() {
    TVM_FFI_ICHECK(!arguments || index < count);
    return arguments ? convert<T>(arguments[index++]) : convert<T>(list[index++]);
  }

  template <class Reader>
  auto next_tensor(Reader read) {
    const auto tensor = next<OptionalTensor>();
    return tensor.has_value() ? read(tensor.value()) : decltype(read(std::declval<Tensor>())){};
  }

  template <class T = void>
  T* next_pointer() {
    return static_cast<T*>(next_tensor(data_of));
  }
  Array next_array() { return next_tensor(static_cast<Array (*)(Tensor)>(array)); }

 private:
  static void* data_of(Tensor x) { return pointer<void>(x); }

  List list;
  const tvm::ffi::AnyView* arguments = nullptr;
  int count = 0, index = 0;
};

}  // namespace fastpatch

// Exports `void function(Fields)`, which reads its arguments in order.
#define FASTPATCH_EXPORT_FIELDS(name, function)                                                                      \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) { \
    TVM_FFI_SAFE_CALL_BEGIN();                                                                                       \
    function(fastpatch::Fields(reinterpret_cast<const tvm::ffi::AnyView*>(arguments), count));                       \
    TVM_FFI_SAFE_CALL_END();                                                                                         \
  }
