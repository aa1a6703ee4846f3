#include "kernels/linear/convert.h"

#include "bindings/weights.h"

namespace fastpatch::convert_binding {
namespace {

Cast cast_of(const OptionalTensor& x, const OptionalTensor& out) {
  return {array(x), array(out), x.has_value() ? x.value().numel() : 0};
}

void cast_all(Tensor x0, OptionalTensor x1, OptionalTensor x2, OptionalTensor x3, OptionalTensor x4, OptionalTensor x5,
              OptionalTensor x6, Tensor out0, OptionalTensor out1, OptionalTensor out2, OptionalTensor out3,
              OptionalTensor out4, OptionalTensor out5, OptionalTensor out6) {
  const CastParams params = {{cast_of(x0, out0), cast_of(x1, out1), cast_of(x2, out2), cast_of(x3, out3),
                              cast_of(x4, out4), cast_of(x5, out5), cast_of(x6, out6)}};
  launch_on_device_of(x0, "casts", [&](cudaStream_t stream) { return casts(params, stream); });
}

void add_two(Tensor a, Tensor b, Tensor out) {
  launch_on_device_of(a, "add",
                      [&](cudaStream_t stream) { return add(array(a), array(b), array(out), a.numel(), stream); });
}

void unpack_weight(Fields f) {
  const Tensor out = f.next<Tensor>();
  const Element element = next_element(f);
  const PackedWeight weight = next_weight(f);
  launch_on_device_of(out, "unpack", [&](cudaStream_t stream) {
    return unpack(element, weight, array(out), out.size(0), out.size(1), stream);
  });
}

}  // namespace
}  // namespace fastpatch::convert_binding

FASTPATCH_EXPORT(casts, fastpatch::convert_binding::cast_all);
FASTPATCH_EXPORT(add, fastpatch::convert_binding::add_two);
FASTPATCH_EXPORT_FIELDS(unpack, fastpatch::convert_binding::unpack_weight);
