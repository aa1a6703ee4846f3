#include "kernels/linear/adapters.h"

#include <array>

#include "bindings/export.h"
#include "bindings/tensors.h"

namespace fastpatch::adapters_binding {
namespace {

using Three = std::array<OptionalTensor, kMostAdapters>;
using Sites = std::array<int, kMostAdapters>;

int count_of(const Three& tensors) { return 1 + tensors[1].has_value() + tensors[2].has_value(); }

// The sides of a call's adapters, of which each launch takes some.
struct Adapters {
  AdapterParams shared = {};
  AdapterSide downs[kMostAdapters] = {}, ups[kMostAdapters] = {};

  // The layers' widths are those of `per_layer` along this axis.
  Adapters(Tensor hidden, Tensor matrices, const Three& per_layer, int axis) {
    shared.count = count_of(per_layer), shared.dtype = dtype_of(hidden);
    shared.hidden_width = hidden.size(-1), shared.rows = hidden.numel() / shared.hidden_width;
    shared.padded_rank = matrices.size(0), shared.matrices_width = matrices.size(1);
    shared.matrices = pointer<void>(matrices);
    int column = shared.matrices_width;
    for (int at = shared.count - 1; at >= 0; --at) {
      ups[at].width = per_layer[at].value().size(axis), ups[at].column = column -= ups[at].width;
      ups[at].is_transposed = true;
    }
    for (int at = 0; at < shared.count; ++at)
      downs[at].width = column / shared.count, downs[at].column = at * downs[at].width;
  }

  void set_hidden(AdapterSide* sides, Tensor hidden, float scale = 1) {
    for (int at = 0; at < shared.count; ++at) {
      sides[at].hidden = pointer<uint16_t>(hidden) + at * shared.padded_rank, sides[at].scale = scale;
    }
  }

  void set_input(Tensor x, const OptionalTensor& seed, const Sites& sites, int dropped_levels) {
    for (int at = 0; at < shared.count; ++at) {
      downs[at].rows = pointer<void>(x);
      downs[at].dropout = {pointer<int64_t>(seed), sites[at], seed.has_value() ? dropped_levels : 0};
    }
  }

  void set_results(const Three& results, const Three& sums = {}) {
    for (int at = 0; at < shared.count; ++at)
      ups[at].rows = pointer<void>(results[at]), ups[at].out = pointer<void>(sums[at]);
  }

  void set_weights(const Three& of_downs, const Three& of_ups) {
    shared.rank = of_downs[0].value().size(0);
    for (int at = 0; at < shared.count; ++at)
      downs[at].weight = array(of_downs[at]), ups[at].weight = array(of_ups[at]);
  }

  AdapterParams with(const AdapterSide* first, const AdapterSide* second = nullptr) const {
    AdapterParams params = shared;
    std::copy_n(first, shared.count, params.sides);
    if (second) std::copy_n(second, shared.count, params.sides + shared.count), params.count *= 2;
    return params;
  }
};

void down(Tensor x, OptionalTensor down0, OptionalTensor down1, OptionalTensor down2, OptionalTensor up0,
          OptionalTensor up1, OptionalTensor up2, Tensor hidden, Tensor matrices, OptionalTensor seed, int site0,
          int site1, int site2, int dropped_levels, float scale) {
  Adapters a(hidden, matrices, {up0, up1, up2}, 0);
  a.set_weights({down0, down1, down2}, {up0, up1, up2});
  a.set_input(x, seed, {site0, site1, site2}, dropped_levels);
  a.set_hidden(a.downs, hidden, scale);
  launch_on_device_of(x, "adapters_down", [&](cudaStream_t stream) {
    const cudaError_t status = pack_adapters(a.with(a.downs, a.ups), stream);
    return status ? status : project_to_rank(a.with(a.downs), stream);
  });
}

void up(OptionalTensor result0, OptionalTensor result1, OptionalTensor result2, Tensor hidden, Tensor matrices,
        OptionalTensor sum0, OptionalTensor sum1, OptionalTensor sum2) {
  Adapters a(hidden, matrices, {result0, result1, result2}, -1);
  a.set_results({result0, result1, result2}, {sum0, sum1, sum2});
  a.set_hidden(a.ups, hidden);
  launch_on_device_of(hidden, "adapters_up",
                      [&](cudaStream_t stream) { return expand_from_rank(a.with(a.ups), false, stream); });
}

// `grad_hidden` is scratch memory. `grad_sum` gets `grad_x` plus the adapters' share, if those are given.
void backward(Tensor x, Tensor hidden, Tensor matrices, OptionalTensor grad_x, OptionalTensor grad0,
              OptionalTensor grad1, OptionalTensor grad2, Tensor grad_hidden, OptionalTensor down0,
              OptionalTensor down1, OptionalTensor down2, OptionalTensor up0, OptionalTensor up1, OptionalTensor up2,
              OptionalTensor grad_sum, OptionalTensor seed, int site0, int site1, int site2, int dropped_levels,
              float scale) {
  Adapters a(hidden, matrices, {grad0, grad1, grad2}, -1);
  a.set_weights({down0, down1, down2}, {up0, up1, up2});
  a.set_input(x, seed, {site0, site1, site2}, dropped_levels);
  a.set_results({grad0, grad1, grad2});
  a.set_hidden(a.downs, grad_hidden);
  launch_on_device_of(x, "adapters_backward", [&](cudaStream_t stream) {
    a.set_hidden(a.ups, grad_hidden, scale);
    if (const cudaError_t status = project_to_rank(a.with(a.ups), stream)) return status;
    a.set_hidden(a.ups, hidden);
    const cudaError_t status = adapter_gradients(a.with(a.downs, a.ups), stream);
    a.downs[0].rows = pointer<void>(grad_x), a.downs[0].out = pointer<void>(grad_sum);
    return status || !grad_x.has_value() ? status : expand_from_rank(a.with(a.downs), true, stream);
  });
}

}  // namespace
}  // namespace fastpatch::adapters_binding

FASTPATCH_EXPORT(adapters_down, fastpatch::adapters_binding::down);
FASTPATCH_EXPORT(adapters_up, fastpatch::adapters_binding::up);
FASTPATCH_EXPORT(adapters_backward, fastpatch::adapters_binding::backward);
