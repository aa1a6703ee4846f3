#include "bindings/export.h"
#include "bindings/tensors.h"
#include "kernels/recurrent/convolution.h"
#include "kernels/recurrent/convolution_step.h"
#include "kernels/recurrent/delta_chunks.h"
#include "kernels/recurrent/delta_rule.h"
#include "kernels/recurrent/state_space.h"

namespace fastpatch::recurrent_binding {
namespace {

Sequence sequence(Tensor x) { return {array(x), stride(x, 0), stride(x, 1), stride(x, 2)}; }
Sequence sequence(const OptionalTensor& x) { return x.has_value() ? sequence(x.value()) : Sequence{}; }

// Of [batch, channels, 1].
Sequence channels(const OptionalTensor& x) {
  return x.has_value() ? Sequence{array(x), stride(x.value(), 0), 0, stride(x.value(), 1)} : Sequence{};
}

void convolve(Tensor state, OptionalTensor x, OptionalTensor in_gate, OptionalTensor out_gate, Tensor weight,
              OptionalTensor bias, Tensor out, OptionalTensor gated, bool silu) {
  ConvolutionStepParams p;
  p.x = channels(x), p.in_gate = channels(in_gate), p.out_gate = channels(out_gate);
  p.state = array(state), p.weight = array(weight), p.bias = array(bias), p.out = array(out), p.gated = array(gated);
  p.batch = state.size(0), p.channels = state.size(1), p.taps = state.size(2), p.silu = silu;
  launch_on_device_of(state, "convolution_step", [&](cudaStream_t stream) { return convolution_step(p, stream); });
}

void convolve_texts(Tensor x, Tensor weight, OptionalTensor bias, OptionalTensor d_out, Tensor result,
                    OptionalTensor d_parameters, bool silu) {
  ConvolutionParams p;
  p.x = sequence(x), p.weight = array(weight), p.bias = array(bias), p.d_out = sequence(d_out);
  p.result = array(result), p.d_parameters = pointer<float>(d_parameters);
  p.batch = x.size(0), p.tokens = x.size(1), p.channels = x.size(2), p.taps = weight.size(1), p.silu = silu;
  launch_on_device_of(x, "convolution", [&](cudaStream_t stream) { return convolution(p, stream); });
}

void delta(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, OptionalTensor log_rate, OptionalTensor step_bias,
           bool beta_is_logit, OptionalTensor state, Tensor new_state, Tensor out, OptionalTensor gate,
           OptionalTensor norm_weight, OptionalTensor normed, double eps, double offset, bool silu) {
  DeltaRuleParams p;
  p.q = sequence(q), p.k = sequence(k), p.v = sequence(v), p.decay = sequence(decay), p.beta = sequence(beta);
  p.log_rate = array(log_rate), p.step_bias = array(step_bias), p.beta_is_logit = beta_is_logit;
  p.state = pointer<float>(state), p.new_state = pointer<float>(new_state), p.out = array(out);
  p.norm = {sequence(gate), array(norm_weight), array(normed), float(eps), float(offset), silu};
  p.batch = v.size(0), p.tokens = v.size(1), p.heads = v.size(2), p.key_heads = k.size(2);
  p.key_size = k.size(3), p.value_size = v.size(3);
  launch_on_device_of(q, "delta_rule", [&](cudaStream_t stream) { return delta_rule(p, stream); });
}

DeltaChunksParams chunks_of(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, const OptionalTensor& state,
                            Tensor scratch) {
  DeltaChunksParams p = {};
  p.q = sequence(q), p.k = sequence(k), p.v = sequence(v), p.decay = sequence(decay), p.beta = sequence(beta);
  p.state = pointer<float>(state), p.scratch = pointer<void>(scratch);
  p.batch = v.size(0), p.tokens = v.size(1), p.heads = v.size(2), p.key_heads = k.size(2);
  p.key_size = k.size(3), p.value_size = v.size(3);
  return p;
}

void delta_in_chunks(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, OptionalTensor state, Tensor scratch,
                     Tensor out, Tensor new_state) {
  DeltaChunksParams p = chunks_of(q, k, v, decay, beta, state, scratch);
  p.out = sequence(out), p.new_state = pointer<float>(new_state);
  for (const auto step : {prepare_delta_chunks, scan_delta_chunks}) {
    launch_on_device_of(q, "delta_chunks", [&](cudaStream_t stream) { return step(p, stream); });
  }
}

void delta_backward(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, OptionalTensor state, Tensor scratch,
                    Tensor d_out, OptionalTensor d_new_state, Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_decay,
                    Tensor d_beta, OptionalTensor d_state) {
  DeltaChunksParams p = chunks_of(q, k, v, decay, beta, state, scratch);
  p.d_out = sequence(d_out), p.d_new_state = pointer<float>(d_new_state), p.d_state = pointer<float>(d_state);
  p.d_q = sequence(d_q), p.d_k = sequence(d_k), p.d_v = sequence(d_v);
  p.d_decay = sequence(d_decay), p.d_beta = sequence(d_beta);
  for (const auto step : {prepare_delta_chunks, scan_delta_chunks, delta_chunk_gradients}) {
    launch_on_device_of(q, "delta_chunks_backward", [&](cudaStream_t stream) { return step(p, stream); });
  }
}

void scan(Tensor x, Tensor step, Tensor b, Tensor c, Tensor rate, Tensor step_bias, Tensor skip, bool rate_is_log,
          double shortest_step, double longest_step, OptionalTensor state, Tensor new_state, Tensor out,
          OptionalTensor gate, OptionalTensor gated) {
  StateSpaceParams p;
  p.x = sequence(x), p.step = sequence(step), p.b = sequence(b), p.c = sequence(c);
  p.rate = array(rate), p.step_bias = array(step_bias), p.skip = array(skip), p.rate_is_log = rate_is_log;
  p.shortest_step = shortest_step, p.longest_step = longest_step;
  p.state = pointer<float>(state), p.new_state = pointer<float>(new_state), p.out = array(out);
  p.gate = sequence(gate), p.gated = array(gated);
  p.batch = x.size(0), p.tokens = x.size(1), p.heads = x.size(2), p.groups = b.size(2);
  p.head_size = x.size(3), p.state_size = b.size(3);
  launch_on_device_of(x, "state_space", [&](cudaStream_t stream) { return state_space(p, stream); });
}

}  // namespace
}  // namespace fastpatch::recurrent_binding

FASTPATCH_EXPORT(convolution_step, fastpatch::recurrent_binding::convolve);
FASTPATCH_EXPORT(convolution, fastpatch::recurrent_binding::convolve_texts);
FASTPATCH_EXPORT(delta_scratch_bytes, fastpatch::delta_scratch_bytes);
FASTPATCH_EXPORT(delta_chunks, fastpatch::recurrent_binding::delta_in_chunks);
FASTPATCH_EXPORT(delta_chunks_backward, fastpatch::recurrent_binding::delta_backward);
FASTPATCH_EXPORT(delta_rule, fastpatch::recurrent_binding::delta);
FASTPATCH_EXPORT(state_space, fastpatch::recurrent_binding::scan);
