// Repeats a list of launches on other tensors, in one call from Python.
#include <tvm/ffi/container/array.h>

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

// A tensor among a launch's arguments. It lies `offset` bytes into the tensor numbered `source` of a run.
struct Operand {
  int position, source;
  uintptr_t offset;
  Layout layout;
};

struct Launch {
  ffi::Function kernel;
  std::vector<ffi::Any> arguments;  // with None for each operand
  std::vector<Operand> operands;

  void run(const std::vector<uintptr_t>& addresses) const {
    ffi::AnyView values[kMostArguments];
    DLTensor tensors[kMostArguments];
    std::copy(arguments.begin(), arguments.end(), values);
    for (const Operand& operand : operands) {
      tensors[operand.position] = operand.layout.at(addresses[operand.source] + operand.offset);
      values[operand.position] = &tensors[operand.position];
    }
    ffi::Any result;
    kernel.CallPacked(values, arguments.size(), &result);
  }
};

// Memory that the recorded launches could use, and where a run has it.
struct Buffer {
  uintptr_t start, end;
  int source;
  uintptr_t offset;
};

// Null unless exactly one buffer holds the tensor. Two that overlap now may lie apart in a later run.
const Buffer* buffer_of(const DLTensor& x, const std::vector<Buffer>& buffers) {
  const auto holds = [start = address_of(x), end = address_of(x) + span_of(x)](const Buffer& buffer) {
    return buffer.start <= start && end <= buffer.end;
  };
  const bool is_unique = std::count_if(buffers.begin(), buffers.end(), holds) == 1;
  return is_unique ? &*std::find_if(buffers.begin(), buffers.end(), holds) : nullptr;
}

// Each of `calls` is a function and then its arguments, whose tensors are views of the `given` or `scratch` ones.
//
// Gives a function that holds none of their memory, or None if a call has used any other. It takes tensors in the
// place of the given ones, and then one that has the scratch memory at `offsets`. It returns false, and launches
// nothing, if a layout differs.
ffi::Optional<ffi::Function> bind(ffi::Array<ffi::Tensor> given, ffi::Array<ffi::Tensor> scratch,
                                  ffi::Array<int64_t> offsets, ffi::Array<ffi::Array<ffi::Any>> calls) {
  std::vector<Buffer> buffers;
  std::vector<Layout> layouts;
  const auto add_buffer = [&](const DLTensor& x, uintptr_t offset) {
    buffers.push_back({address_of(x), address_of(x) + span_of(x), int(layouts.size()), offset});
  };
  for (const ffi::Tensor& x : given) add_buffer(*x.GetDLTensorPtr(), 0), layouts.emplace_back(*x.GetDLTensorPtr());
  for (size_t i = 0; i < scratch.size(); ++i) add_buffer(*scratch[i].GetDLTensorPtr(), offsets[i]);

  std::vector<Launch> launches;
  for (const ffi::Array<ffi::Any>& call : calls) {
    TVM_FFI_ICHECK_LE(call.size(), size_t(kMostArguments));
    Launch launch = {call[0].cast<ffi::Function>()};
    for (int position = 0; position + 1 < int(call.size()); ++position) {
      const ffi::Any argument = call[position + 1];
      const bool is_tensor = argument.type_index() == ffi::TypeIndex::kTVMFFITensor;  // A cast would take None too.
      launch.arguments.push_back(is_tensor ? ffi::Any() : argument);
      if (!is_tensor) continue;
      const DLTensor& x = *argument.cast<DLTensor*>();
      const Buffer* buffer = buffer_of(x, buffers);
      if (!buffer) return std::nullopt;
      launch.operands.push_back({position, buffer->source, buffer->offset + address_of(x) - buffer->start, Layout(x)});
    }
    launches.push_back(std::move(launch));
  }

  return ffi::Function::FromPacked(
      [layouts = std::move(layouts), launches = std::move(launches)](ffi::PackedArgs tensors, ffi::Any* has_run) {
        TVM_FFI_ICHECK_EQ(size_t(tensors.size()), layouts.size() + 1);
        std::vector<uintptr_t> addresses(tensors.size());
        *has_run = false;
        for (size_t i = 0; i < addresses.size(); ++i) {
          const DLTensor& x = *tensors[i].cast<DLTensor*>();
          if (i < layouts.size() && !layouts[i].fits(x)) return;
          addresses[i] = address_of(x);
        }
        for (const Launch& launch : launches) launch.run(addresses);
        *has_run = true;
      });
}

}  // namespace
}  // namespace fastpatch::launch_list_binding

FASTPATCH_EXPORT(bind_launches, fastpatch::launch_list_binding::bind);
