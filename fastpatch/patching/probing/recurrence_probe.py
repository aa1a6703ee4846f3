"""Shows that a recurrent layer's function computes what its substitute does."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpatch.compat import recurrences
from fastpatch.guards.trace import Trace
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.coverage import Coverage
from fastpatch.patching.probing.stand_in import noise
from fastpatch.patching.probing.verdict import Unrecognised

Call = dict[str, Any]

_BATCH, _HEADS, _SIZE, _CHUNK = 2, 4, 8, 4
_OPERATORS = probe.ARITHMETIC | {
    *("sum", "rsqrt", "exp", "silu", "softplus", "bmm", "convolution", "copy_", "zeros", "zeros_like"),
    *("repeat_interleave", "index_select"),
}
# A chunk's tokens meet in triangular matrices.
_CHUNKED_OPERATORS = _OPERATORS | {
    *("constant_pad_nd", "cumsum", "ones", "triu", "tril", "bitwise_not", "masked_fill", "linalg_solve_triangular")
}
# A substitute takes only the values of these with which the probe ran.
_SETTINGS = ("activation", "output_final_state", "use_qk_l2norm_in_kernel", "dt_softplus", "return_final_states")


def _convolutions(dtype: torch.dtype) -> Iterator[Call]:
    for taps, activation in (4, "silu"), (3, None), (7, "swish"):
        yield {
            "hidden_states": noise(_BATCH, _SIZE, 1, dtype=dtype),
            "conv_state": noise(_BATCH, _SIZE, taps, dtype=dtype),
            "weight": noise(_SIZE, taps, dtype=dtype),
            "bias": None if taps == 4 else noise(_SIZE, dtype=dtype),
            "activation": activation,
        }


def _whole_convolutions(dtype: torch.dtype) -> Iterator[Call]:
    for tokens, taps, activation in (9, 4, "silu"), (2, 3, None), (5, 2, "swish"):
        yield {
            "hidden_states": noise(_BATCH, tokens, _SIZE, dtype=dtype).mT,
            "weight": noise(_SIZE, taps, dtype=dtype),
            "bias": None if taps == 4 else noise(_SIZE, dtype=dtype),
            "activation": activation,
        }


def _delta_rules(dtype: torch.dtype) -> Iterator[Call]:
    # The last is small enough for the epsilon to count, and has grouped heads, which older versions do not take.
    for tokens, key_heads, scale in (
        (1, _HEADS, 30.0),
        (_CHUNK, _HEADS, 1e-3),
        (2 * _CHUNK + 1, _HEADS, 1.0),
        (3, 2, 1.0),
    ):
        key_size = _SIZE * (1 + tokens % 2)
        q, k = (scale * noise(2, _BATCH, tokens, key_heads, key_size)).to(dtype)
        yield {
            "query": q,
            "key": k,
            "value": noise(_BATCH, tokens, _HEADS, _SIZE + 4, dtype=dtype),
            "g": -noise(_BATCH, tokens, _HEADS).abs(),
            "beta": noise(_BATCH, tokens, _HEADS, dtype=dtype).sigmoid() * 2,
            "initial_state": None if tokens == _CHUNK else noise(_BATCH, _HEADS, key_size, _SIZE + 4),
            "output_final_state": tokens != 3,
            "use_qk_l2norm_in_kernel": True,
        }


def _state_space(dtype: torch.dtype, groups: int, *tokens: int) -> Call:
    return {
        "hidden_states": noise(_BATCH, *tokens, _HEADS, _SIZE, dtype=dtype),
        "dt": noise(_BATCH, *tokens, _HEADS, dtype=dtype),
        "A": -noise(_HEADS).exp(),
        **{name: noise(_BATCH, *tokens, groups, 2 * _SIZE, dtype=dtype) for name in "BC"},
        **{name: noise(_HEADS, dtype=dtype) for name in ("D", "dt_bias")},
        "dt_softplus": True,
    }


def _state_space_updates(dtype: torch.dtype) -> Iterator[Call]:
    for groups in 1, 2:
        call, state = _state_space(dtype, groups), noise(_BATCH, _HEADS, _SIZE, 2 * _SIZE)
        expanded = {name: call[name][..., None].expand(*call[name].shape, _SIZE) for name in ("dt", "D", "dt_bias")}
        yield call | expanded | {"A": call["A"][:, None, None].expand(state.shape[1:]), "state": state}


def _state_space_scans(dtype: torch.dtype) -> Iterator[Call]:
    for tokens, groups, limits in (_CHUNK, 1, (0.0, torch.inf)), (2 * _CHUNK + 1, 2, (0.5, 1.0)), (1, 2, (0.0, 1e3)):
        yield _state_space(dtype, groups, tokens) | {
            "chunk_size": _CHUNK,
            "initial_states": None if groups == 1 else noise(_BATCH, _HEADS, _SIZE, 2 * _SIZE),
            "dt_limit": limits,
            "return_final_states": tokens > 1,
        }


_PROBES: dict[Any, tuple[Callable[[torch.dtype], Iterator[Call]], frozenset[str]]] = {
    recurrences.convolution_update: (_convolutions, _OPERATORS),
    recurrences.whole_convolution: (_whole_convolutions, _OPERATORS),
    recurrences.dilated_convolution: (_whole_convolutions, _OPERATORS),
    recurrences.recurrent_delta_rule: (_delta_rules, _OPERATORS),
    recurrences.chunked_delta_rule: (
        lambda dtype: (call | {"chunk_size": _CHUNK} for call in _delta_rules(dtype)),
        _CHUNKED_OPERATORS,
    ),
    recurrences.state_space_update: (_state_space_updates, _OPERATORS),
    recurrences.chunked_state_space: (_state_space_scans, _CHUNKED_OPERATORS | {"clamp"}),
}


def _outcome(function: Callable[..., Any], call: Call) -> list[Any]:
    """Its results, then its arguments, some of which it may have changed."""
    call = tree_map_only(Tensor, lambda x: x if 0 in x.stride() else x.clone(), call)
    return tree_leaves((function(**call), call))


def _agree(ours: Any, stock: Any, dtype: torch.dtype) -> bool:
    if not (isinstance(ours, Tensor) and isinstance(stock, Tensor)):
        return type(ours) is type(stock) and ours == stock
    is_alike = (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    return is_alike and probe.agree(ours.flatten(), stock.flatten(), dtype)


def require_same(function: Callable[..., Any], substitute: Callable[..., Any]) -> Trace:
    """Refuses a function that the substitute cannot replace. Gives a trace of the code that ran."""
    (calls, operators), log, coverage = _PROBES[substitute], probe.OpLog(), Coverage()
    for dtype in torch.float32, torch.bfloat16:
        for call in calls(dtype):
            try:
                with log, coverage.of_one_run(), probe.stock_may_fail():
                    stock = _outcome(function, call)
            except probe.ProbeFailed:
                if "key" in call and call["key"].shape[2] < _HEADS:
                    continue
                raise
            pairs = itertools.zip_longest(_outcome(substitute, call), stock)
            if not all(_agree(*pair, dtype) for pair in pairs):
                raise Unrecognised(f"its {function.__name__} is not the recurrence that its parameters suggest")
            # Random inputs would not reach any other bounds of these two.
            bounded = {step for step in log.steps if step[0] in ("clamp", "softplus")}
            if bounded - {("softplus",), ("clamp", *call.get("dt_limit", ()))}:
                raise Unrecognised(f"its {function.__name__} has bounds of its own")
            log.steps.clear()
    log.require_only(operators)
    require_settled(coverage.without_explored(), fixed=(*_SETTINGS, recurrences.EXPORTING))
    return coverage.trace
