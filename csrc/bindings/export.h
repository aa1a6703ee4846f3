// FASTPATCH_EXPORT(name, function) makes a function callable from Python.
//
// tvm-ffi's own macro inlines an error path for every argument, which takes the compiler longer than most kernels do.
// Here it passes untyped values on, and all arguments of one type share a conversion.
#pragma once

#include <tvm/ffi/function.h>

namespace fastpatch {

template <class T>
[[gnu::noinline]] T convert(const tvm::ffi::AnyView& value) {
  return value.cast<T>();
}

template <class T>
using Untyped = tvm::ffi::AnyView;

template <auto kFunction>
struct Exported;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Exported<kFunction> {
  static Result call(Untyped<Parameters>... values) { return kFunction(convert<Parameters>(values)...); }
};

}  // namespace fastpatch

#define FASTPATCH_EXPORT(name, function) TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, fastpatch::Exported<function>::call)
