"""A recurrent op opens a launch, which takes on the gates before and after it and updates the state in place."""

from typing import Any

import torch
from torch import Tensor

from fastpatch.graphs.fusion.launches import Launches, Rules, first_of
from fastpatch.graphs.fusion.linear import is_same
from fastpatch.graphs.fusion.steps import made_by, uncast
from fastpatch.ops.activation.activations import SIGMOID, SILU
from fastpatch.ops.core.operands import storage_of
from fastpatch.ops.norm import norm_kernel
from fastpatch.ops.recurrent.convolution import ConvolutionStep, convolution_step
from fastpatch.ops.recurrent.delta_rule import LARGEST_HEAD, DeltaRule, HeadNorm, delta_rule
from fastpatch.ops.recurrent.operands import are_floats, is_state
from fastpatch.ops.recurrent.state_space import StateSpace, state_space

aten = torch.ops.aten
Maybe = Tensor | None


def _operands(x: Any, func: Any, count: int = 1) -> tuple[Any, ...]:
    """Those from which `func` would make exactly `x`, which is pending. Otherwise, so many None."""
    step = made_by(x, func)
    return step.args if step and step.layout.shape == x.shape and len(step.args) == count else (None,) * count


def _written(x: Any, shape: tuple[int, ...]) -> Maybe:
    """`x` before any casts, if that is a tensor of floats which has this shape and is not pending."""
    x = uncast(x)
    return x if isinstance(x, Tensor) and x.shape == shape and are_floats(x) else None


def _open(launches: Launches, launch: ConvolutionStep | DeltaRule | StateSpace) -> None:
    launches.write(x for x in vars(launch).values() if isinstance(x, Tensor))
    launches.send()
    launches.open = launch


def _convolution(launches: Launches, x: Tensor, *others: Any) -> Tensor:
    launch = ConvolutionStep(x, *others, out=launches.unwritten(x, x.shape))  # type: ignore[misc]
    a, b = (_written(factor, x.shape) for factor in _operands(launches.pending.operand(x), aten.mul.Tensor, 2))
    if a is not None and b is not None:
        launch.x, launch.in_gate = a, b
    _open(launches, launch)
    return launch.out


def _gate_after_convolution(launches: Launches, a: Tensor, b: Tensor | float) -> Maybe:
    launch = launches.open
    if not (isinstance(launch, ConvolutionStep) and launch.gated is None and isinstance(b, Tensor)):
        return None
    if not (a.shape == b.shape == launch.out.shape and a.dtype is b.dtype and a.device == b.device):
        return None
    for out, gate in (a, b), (b, a):
        if is_same(out, launch.out) and not launches.awaits(gate):
            launches.write([gate])
            launch.out_gate, launch.gated = gate, launches.unwritten(out, out.shape)
            return launch.gated
    return None


def _log_of_rate(rate: Any, heads: int) -> Maybe:
    """a, if `rate` is -exp(a)."""
    log = _written(_operands(_operands(rate, aten.neg.default)[0], aten.exp.default)[0], (heads,))
    return log if log is not None and log.is_contiguous() else None


def _take_on_gates(launches: Launches, launch: DeltaRule) -> None:
    shape = launch.beta.shape
    if (
        logit := _written(_operands(launches.pending.operand(launch.beta), aten.sigmoid.default)[0], shape)
    ) is not None:
        launch.beta, launch.beta_is_logit = logit, True
    rate, step = _operands(launches.pending.operand(launch.decay), aten.mul.Tensor, 2)
    step, bias = _operands(_operands(step, aten.softplus.default)[0], aten.add.Tensor, 2)
    log_rate, step, bias = _log_of_rate(rate, shape[2]), _written(step, shape), _written(bias, shape[2:])
    if log_rate is not None and step is not None and bias is not None and bias.is_contiguous():
        launch.decay, launch.rates = step, (log_rate, bias)


def _unrepeated(launches: Launches, x: Tensor) -> Tensor:
    """The heads of which `x` is a pending `repeat_interleave`, or else `x`."""
    step = made_by(launches.pending.operand(x), aten.clone.default)
    source = step.args[0] if step else None
    if not isinstance(source, Tensor) or source.dim() != 5 or source.stride(3):
        return x
    batch, tokens, heads, repeats, size = source.shape
    return source[:, :, :, 0] if x.shape == (batch, tokens, heads * repeats, size) else x


def _uncopied(launches: Launches, state: Maybe) -> Maybe:
    """The state of which this is a pending copy, or else itself."""
    (source,) = _operands(launches.pending.operand(state), aten.clone.default)
    return source if isinstance(source, Tensor) and is_state(source, source.shape) else state


def _results(launches: Launches, x: Tensor, dtype: torch.dtype, *state_size: int) -> tuple[Tensor, Tensor]:
    """An output in the shape of `x`, and a state for each of its heads."""
    out = launches.unwritten(x.new_empty(0, dtype=dtype), x.shape)
    return out, launches.unwritten(x.new_empty(0, dtype=torch.float32), (len(x), x.shape[2], *state_size))


def _delta_rule(
    launches: Launches, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Maybe
) -> tuple[Tensor, Tensor]:
    results = _results(launches, v, v.dtype, k.shape[3], v.shape[3])
    if (sources := (_unrepeated(launches, q), _unrepeated(launches, k)))[0].shape == sources[1].shape:
        q, k = sources
    launch = DeltaRule(q, k, v, decay, beta, _uncopied(launches, state), *results)
    _take_on_gates(launches, launch)
    _open(launches, launch)
    return results


def _norm_after_delta_rule(
    launches: Launches, x: Tensor, gate: Maybe, weight: Maybe, bias: Maybe, dtype: torch.dtype, *settings: Any
) -> Maybe:
    launch, (eps, offset, _, center, clamp, fusion, activation) = launches.open, settings
    if not (isinstance(launch, DeltaRule) and not launch.norm and is_same(x, launch.out)):
        return None
    if fusion != norm_kernel.GATE_AFTER or activation not in (SILU, SIGMOID) or bias is not None or center or clamp:
        return None
    if gate is None or weight is None or dtype is not x.dtype or not are_floats(x, gate, weight):
        return None
    shape = launch.out.shape
    if shape[1] != 1 or not x.shape[-1] == shape[3] <= LARGEST_HEAD:
        return None
    if any(launches.awaits(t) or not t.is_contiguous() for t in (gate, weight)):
        return None
    launches.write([gate, weight])
    launch.norm = HeadNorm(gate.view(shape), weight, launches.unwritten(x, shape), eps, offset, activation)
    return launch.norm.out.view(x.shape)


def _state_space(launches: Launches, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *operands, dtype = others
    results = _results(launches, x, dtype, x.shape[3], operands[1].shape[3])
    fields: tuple[Any, ...] = x, *operands, *results
    launch = StateSpace(*fields)
    launch.state = _uncopied(launches, launch.state)
    if (log_rate := _log_of_rate(launches.pending.operand(launch.rate), x.shape[2])) is not None:
        launch.rate, launch.rate_is_log = log_rate, True
    _open(launches, launch)
    return results


def _gate_state_space(launches: Launches, x: Any, gate: Any) -> Maybe:
    """x * silu(gate), if x is the open launch's output."""
    launch = launches.open
    if not (isinstance(launch, StateSpace) and launch.gated is None and is_same(x, launch.out)):
        return None
    batch, tokens = launch.out.shape[:2]
    if not (tokens == 1 and isinstance(gate, Tensor) and gate.shape == x.shape and are_floats(x, gate)):
        return None
    if len(gate) != batch or not gate[0].is_contiguous() or launches.awaits(gate):
        return None
    launches.write([gate])
    launch.gate, launch.gated = gate.view(launch.out.shape), launches.unwritten(x, launch.out.shape)
    return launch.gated.view(x.shape)


def _norm_after_state_space(launches: Launches, x: Tensor, gate: Maybe, *settings: Any) -> Maybe:
    """Its rows span many heads, so the launch takes on only the gate. What is left can open the next launch."""
    # Before it is normalised, the product may be too large for fp16.
    if settings[-2:] != (norm_kernel.GATE_BEFORE, SILU) or x.dtype is torch.float16:
        return None
    if (gated := _gate_state_space(launches, x, gate)) is None:
        return None
    return launches.dispatch(norm_kernel.norm, gated, None, *settings[:-2], norm_kernel.ALONE, 0)


def _product_after_state_space(launches: Launches, x: Tensor, activated: Tensor | float) -> Maybe:
    (gate,) = _operands(launches.pending.operand(activated), aten.silu.default)
    return _gate_state_space(launches, x, gate) if gate is not None and gate.dtype is x.dtype else None


def _stand_for_copy(launches: Launches, x: Tensor, of: Tensor) -> Tensor:
    return launches.pending.put_off(x, aten.clone.default, of)


def _copy_of_state(launches: Launches, x: Tensor, memory_format: torch.memory_format | None = None) -> Maybe:
    """A layer may hand its update a copy of the state, and then copy that back. Neither need be made."""
    is_like_a_state = x.dim() == 4 and x.numel() and is_state(x, x.shape) and memory_format is None
    if not (isinstance(launches.open, ConvolutionStep) and is_like_a_state):
        return None
    return _stand_for_copy(launches, launches.pending.allocate(x.shape, x.dtype, x.device), x)


def _store_state(launches: Launches, target: Tensor, source: Tensor, non_blocking: bool = False) -> Maybe:
    launch, pending = launches.open, launches.pending
    if not isinstance(launch, DeltaRule | StateSpace) or launch.state is None or launch.new_state is launch.state:
        return None
    new_state = launch.new_state
    if not (target.shape == source.shape == new_state.shape and is_same(_uncopied(launches, source), new_state)):
        return None
    if _uncopied(launches, target) is not target and target.device == source.device:
        return _stand_for_copy(launches, target, new_state)
    # What is pending would read `new_state`, which is now never written.
    readers = {step for step in pending.steps.values() if storage_of(new_state) in step.reads}
    if not is_same(target, launch.state) or readers - {pending.step_of(source)}:
        return None
    launch.new_state = launch.state
    for copy in new_state, source:
        _stand_for_copy(launches, copy, launch.state)
    return target


KIND = "recurrent"
PATTERNS: Rules = {
    convolution_step: _convolution,
    aten.mul.Tensor: first_of(_gate_after_convolution, _product_after_state_space),
    delta_rule: _delta_rule,
    norm_kernel.norm: first_of(_norm_after_delta_rule, _norm_after_state_space),
    state_space: _state_space,
    aten.clone.default: _copy_of_state,
    aten.copy_.default: _store_state,
}
