// Repeats a list of launches on other tensors, in one call from Python.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/shape.h>

#include <algorithm>
#include <vector>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::launch_list_binding {
namespace {

namespace ffi = tvm::ffi;

constexpr int kMostArguments = 32;
constexpr uintptr_t kAlignment = 16;  // of an address, the most that any choice of a copy goes by

uintptr_t address_of(const DLTensor& x) { return reinterpret_cast<uintptr_t>(x.data) + x.byte_offset; }

// The bytes from a tensor's first element to the end of its last.
uintptr_t span_of(const DLTensor& x) {
  int64_t elements = 1;
  for (int axis = 0; axis < x.ndim; ++axis) {
    if (!x.shape[axis]) return 0;
    elements += (x.shape[axis] - 1) * x.strides[axis];
  }
  return elements * (x.dtype.bits / 8);
}

// All of a tensor but its memory.
class Layout {
 public:
  explicit Layout(const DLTensor& x)
      : shape_(x.shape, x.shape + x.ndim),
        strides_(x.strides, x.strides + x.ndim),
        device_(x.device),
        dtype_(x.dtype),
        misalignment_(address_of(x) % kAlignment) {}

  bool fits(const DLTensor& x) const {
    return std::equal(shape_.begin(), shape_.end(), x.shape, x.shape + x.ndim) &&
           std::equal(strides_.begin(), strides_.end(), x.strides) && x.dtype == dtype_ &&
           x.device.device_type == device_.device_type && x.device.device_id == device_.device_id &&
           address_of(x) % kAlignment == misalignment_;
  }

  DLTensor at(uintptr_t address) const {
    const auto writable = [](const std::vector<int64_t>& values) { return const_cast<int64_t*>(values.data()); };
    return {
        reinterpret_cast<void*>(address), device_, int(shape_.size()), dtype_, writable(shape_), writable(strides_)};
  }

 private:
  std::vector<int64_t> shape_, strides_;
  DLDevice device_;
  DLDataType dtype_;
  uintptr_t misalignment_;
};

// The address of each of a list's buffers in one run.
using Addresses = std::vector<uintptr_t>;

// A tensor among a launch's arguments. It lies `offset` bytes into the buffer with this number.
struct Operand {
  int position, buffer;
  uintptr_t offset;
  Layout layout;
};

// -1 unless exactly one buffer holds the tensor. Two that overlap now may lie apart in a later run.
int buffer_of(const DLTensor& x, const ffi::Shape& bounds) {
  const int64_t start = address_of(x), end = start + span_of(x);
  int found = -1, count = 0;
  for (size_t at = 0; at < bounds.size(); at += 2) {
    if (bounds[at] <= start && end <= bounds[at + 1]) found = at / 2, ++count;
  }
  return count == 1 ? found : -1;
}

// `call` is a function and then its arguments. `bounds` has the first address of each buffer, and the one past its end.
//
// Gives a function of a run's Addresses that holds no tensor's memory, or None if the call has used any other memory.
ffi::Optional<ffi::Function> note(ffi::Array<ffi::Any> call, ffi::Shape bounds) {
  TVM_FFI_ICHECK_LE(call.size(), size_t(kMostArguments));
  std::vector<ffi::Any> arguments;  // with None for each operand
  std::vector<Operand> operands;
  for (int position = 0; position + 1 < int(call.size()); ++position) {
    const ffi::Any argument = call[position + 1];
    const bool is_tensor = argument.type_index() == ffi::TypeIndex::kTVMFFITensor;  // A cast would take None too.
    arguments.push_back(is_tensor ? ffi::Any() : argument);
    if (!is_tensor) continue;
    const DLTensor& x = *argument.cast<DLTensor*>();
    const int buffer = buffer_of(x, bounds);
    if (buffer < 0) return std::nullopt;
    operands.push_back({position, buffer, address_of(x) - bounds[2 * buffer], Layout(x)});
  }

  return ffi::Function::FromPacked([kernel = call[0].cast<ffi::Function>(), arguments = std::move(arguments),
                                    operands = std::move(operands)](ffi::PackedArgs given, ffi::Any* result) {
    const Addresses& addresses = *static_cast<const Addresses*>(given[0].cast<void*>());
    ffi::AnyView values[kMostArguments];
    DLTensor tensors[kMostArguments];
    std::copy(arguments.begin(), arguments.end(), values);
    for (const Operand& operand : operands) {
      tensors[operand.position] = operand.layout.at(addresses[operand.buffer] + operand.offset);
      values[operand.position] = &tensors[operand.position];
    }
    kernel.CallPacked(values, arguments.size(), result);
  });
}

// Joins what note() gave into one function, which takes tensors in the place of the `inputs`, and then any others.
// `places` has two numbers for each buffer: which of those tensors holds it, and at what offset.
//
// That function returns false, and launches nothing, if an input has another layout.
ffi::Function bind(ffi::Array<ffi::Tensor> inputs, ffi::Shape places, ffi::Array<ffi::Function> launches) {
  std::vector<Layout> layouts;
  for (const ffi::Tensor& x : inputs) layouts.emplace_back(*x.GetDLTensorPtr());
  return ffi::Function::FromPacked(
      [layouts = std::move(layouts), places, launches](ffi::PackedArgs tensors, ffi::Any* has_run) {
        *has_run = false;
        for (size_t at = 0; at < layouts.size(); ++at) {
          if (!layouts[at].fits(*tensors[at].cast<DLTensor*>())) return;
        }
        Addresses addresses;
        for (size_t at = 0; at < places.size(); at += 2) {
          TVM_FFI_ICHECK_LT(places[at], tensors.size());
          addresses.push_back(address_of(*tensors[places[at]].cast<DLTensor*>()) + places[at + 1]);
        }
        for (const ffi::Function& launch : launches) launch(static_cast<void*>(&addresses));
        *has_run = true;
      });
}

}  // namespace
}  // namespace fastpatch::launch_list_binding

FASTPATCH_EXPORT(note_launch, fastpatch::launch_list_binding::note);
FASTPATCH_EXPORT(bind_launches, fastpatch::launch_list_binding::bind);
