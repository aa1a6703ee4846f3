"""A recurrent op becomes a launch, which takes on the gates before and after it and updates the state in place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastpatch.ops.activation.activations import SIGMOID, SILU
from fastpatch.ops.norm.norm_kernel import ALONE, GATE_AFTER, GATE_BEFORE, NormCall, norm
from fastpatch.ops.recurrent.convolution import ConvolutionStep, convolution_step
from fastpatch.ops.recurrent.delta_rule import LARGEST_HEAD, DeltaRule, HeadNorm, delta_rule
from fastpatch.ops.recurrent.operands import are_floats, is_state
from fastpatch.ops.recurrent.state_space import StateSpace, state_space
from fastpatch.programs.decode.trace import Node, Trace, aten, copy_node, names_of, stand_in
from fastpatch.programs.decode.views import is_reshape_of, is_same_view

KIND = "recurrent"
Maybe = Tensor | None


def _floats(trace: Trace, x: Any, shape: tuple[int, ...]) -> Maybe:
    """`x` before any casts, if that is a tensor of floats which has this shape."""
    x = trace.uncast(x)
    return x if isinstance(x, Tensor) and x.shape == shape and are_floats(x) else None


def _norms_of(trace: Trace, out: Tensor) -> list[tuple[Node, NormCall]]:
    calls = ((node, NormCall(*node.args)) for node in trace.readers_of(out) if node.function is norm)
    return [(node, call) for node, call in calls if is_reshape_of(call.x, out)]


def _convolution(trace: Trace, node: Node) -> None:
    launch = ConvolutionStep(*node.args, out=node.result)  # type: ignore[misc]
    a, b = (_floats(trace, x, launch.x.shape) for x in trace.arguments_of(launch.x, aten.mul.Tensor))
    if a is not None and b is not None and a.dtype is b.dtype is launch.x.dtype:
        launch.x, launch.in_gate = a, b
    trace.fuse([node], launch)


def _gate_convolution(trace: Trace, node: Node, launch: ConvolutionStep) -> None:
    for product, _, gate in trace.partners_of(launch.out, aten.mul.Tensor):
        fits = gate.shape == launch.out.shape and product.result.is_contiguous()
        if fits and trace.fuse([node, product], replace(launch, out_gate=gate, gated=product.result)):
            return


def _log_of_rate(trace: Trace, rate: Any, heads: int) -> Maybe:
    """a, if `rate` is -exp(a)."""
    log = _floats(trace, trace.argument_of(trace.argument_of(rate, aten.neg.default), aten.exp.default), (heads,))
    return log if log is not None and log.is_contiguous() else None


def _unrepeated(trace: Trace, x: Tensor) -> Tensor:
    """The heads of which `x` is a `repeat_interleave`, or else `x`."""
    copy = trace.made_by(x, aten.clone.default)
    if not copy or (source := copy.args[0]).dim() != 5 or source.stride(3):
        return x
    batch, tokens, heads, repeats, size = source.shape
    return source[:, :, :, 0] if x.shape == (batch, tokens, heads * repeats, size) else x


def _uncopied(trace: Trace, state: Any, reader: Node) -> Any:
    """A layer may hand its update a copy of the state, and then copy that back. Neither need be made."""
    copy = trace.made_by(state, aten.clone.default, until=reader)
    return copy.args[0] if copy and is_state(copy.args[0], state.shape) else state


def _delta_rule(trace: Trace, node: Node) -> None:
    launch = DeltaRule(*node.args, *node.results)
    launch.state, shape = _uncopied(trace, launch.state, node), launch.beta.shape
    if (q := _unrepeated(trace, launch.q)).shape == (k := _unrepeated(trace, launch.k)).shape:
        launch.q, launch.k = q, k
    if (logit := _floats(trace, trace.argument_of(launch.beta, aten.sigmoid.default), shape)) is not None:
        launch.beta, launch.beta_is_logit = logit, True
    rate, step = trace.arguments_of(launch.decay, aten.mul.Tensor)
    step, bias = trace.arguments_of(trace.argument_of(step, aten.softplus.default), aten.add.Tensor)
    step, bias = _floats(trace, step, shape), _floats(trace, bias, shape[2:])
    log_rate = _log_of_rate(trace, rate, shape[2])
    if log_rate is not None and step is not None and bias is not None and bias.is_contiguous():
        launch.decay, launch.rates = step, (log_rate, bias)
    trace.fuse([node], launch)


def _norm_delta_rule(trace: Trace, node: Node, launch: DeltaRule) -> None:
    shape = launch.out.shape
    for reader, call in _norms_of(trace, launch.out) if shape[1] == 1 and shape[3] <= LARGEST_HEAD else ():
        x, gate, weight = call[:3]
        if call.fusion != GATE_AFTER or call.gate not in (SILU, SIGMOID) or call.center or call.clamp:
            continue
        if weight is None or call.bias is not None or call.dtype is not x.dtype or x.shape[-1] != shape[3]:
            continue
        if all(are_floats(x, y) and y.is_contiguous() and trace.maker_of(y) is not node for y in (gate, weight)):
            head_norm = HeadNorm(gate.view(shape), weight, reader.result.view(shape), call.eps, call.offset, call.gate)
            if trace.fuse([node, reader], replace(launch, norm=head_norm)):
                return


def _state_space(trace: Trace, node: Node) -> None:
    launch = StateSpace(*node.args[:-1], *node.results)
    launch.state = _uncopied(trace, launch.state, node)
    if (log_rate := _log_of_rate(trace, launch.rate, launch.x.shape[2])) is not None:
        launch.rate, launch.rate_is_log = log_rate, True
    trace.fuse([node], launch)


def _with_gate(trace: Trace, node: Node, x: Tensor, gate: Any, gated: Tensor) -> Node | None:
    """The state space model's launch, if it can also write `x * silu(gate)`, where `x` is its output."""
    launch, shape = node.args[0], node.args[0].out.shape
    if not (shape[1] == 1 and isinstance(gate, Tensor) and gate.shape == x.shape and are_floats(x, gate)):
        return None
    if len(gate) != shape[0] or not gate[0].is_contiguous() or trace.maker_of(gate) is node:
        return None
    return Node.of(
        replace(launch, gate=gate.view(shape), gated=gated.view(shape)), f"{node.name}+gate", *node.results, gated
    )


def _gate_state_space(trace: Trace, node: Node, launch: StateSpace) -> None:
    """A norm's rows span many heads, so the launch takes on only its gate. What is left can join the next launch."""
    for reader, call in _norms_of(trace, launch.out):
        # Before it is normalised, the product may be too large for fp16.
        if (call.fusion, call.gate) == (GATE_BEFORE, SILU) and call.x.dtype is not torch.float16:
            rest = call._replace(x=stand_in(call.x), other=None, fusion=ALONE, gate=0)
            fused = _with_gate(trace, node, call.x, call.other, rest.x)
            if fused and trace.replace([node, reader], fused, Node(norm, rest, reader.results)):
                return
    for product, x, activated in trace.partners_of(launch.out, aten.mul.Tensor):
        fused = _with_gate(trace, node, x, trace.argument_of(activated, aten.silu.default), product.result)
        if fused and trace.replace([node, product], fused):
            return


def _update_in_place(trace: Trace, store: Node) -> None:
    """Whatever else reads the new state gets a copy of it."""
    state, new_state = store.args[0], _uncopied(trace, store.args[1], store)
    if not (node := trace.made_by(new_state, DeltaRule.run, StateSpace.run, until=store)):
        return
    launch = node.args[0]
    if is_same_view(new_state, launch.new_state) and is_same_view(launch.state, state):
        others = (x for x in node.results if not is_same_view(x, new_state))
        fused = Node.of(replace(launch, new_state=launch.state), names_of([node, store]), *others, changed=[state])
        trace.replace([node, store], fused, copy_node(state, launch.new_state))


def apply(trace: Trace) -> None:
    for op, launch_for in (convolution_step, _convolution), (delta_rule, _delta_rule), (state_space, _state_space):
        for node in trace.calls_of(op):
            launch_for(trace, node)
    steps: Any = (ConvolutionStep, _gate_convolution), (DeltaRule, _norm_delta_rule), (StateSpace, _gate_state_space)
    for kind, extend in steps:
        for node, launch in trace.launches(kind):
            extend(trace, node, launch)
    for node in trace.calls_of(aten.copy_.default):
        _update_in_place(trace, node)
