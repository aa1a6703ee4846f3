"""T5 encoder blocks, run as a plain sequence of calls.

On the kernels, an encoder of flan-t5-base's size spends longer in the block's 17 nested modules than on the GPU.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpatch.ops.gated_activation import gated_activation
from fastpatch.ops.norm import add_then_normalize
from fastpatch.patching import probe
from fastpatch.patching.deferred import is_like, is_plain
from fastpatch.patching.hooks import is_bare
from fastpatch.patching.rules import residual
from fastpatch.patching.rules.mlp import PatchedMlp
from fastpatch.patching.rules.norm import fusable_norm
from fastpatch.patching.swap import swap
from fastpatch.patching.t5_attention import BIAS_CHILD, LEAN, PatchedT5Attention, attend
from fastpatch.patching.twin import BATCH, LENGTH, Twin
from fastpatch.patching.verdict import Findings, Unrecognised, Verdict

_OPERATORS = probe.ARITHMETIC | {"pow", "mean", "rsqrt", "tanh", "gelu", "silu", "relu"}
_IN_STUBS = {"arange", "remainder", "index", "sin"}


class _Parts(NamedTuple):
    first_norm: Any
    attention: Any
    second_norm: Any
    mlp: Any
    rest: tuple[Any, ...]  # what the direct path does without


def _parts(block: Any) -> _Parts:
    sublayers = tuple(block._modules["layer"]._modules.values())
    first, second = sublayers[0]._modules, sublayers[-1]._modules
    mlp = second["DenseReluDense"]
    rest = (*sublayers, mlp, first["dropout"], second["dropout"], mlp._modules["dropout"])
    return _Parts(first["layer_norm"], first["SelfAttention"], second["layer_norm"], mlp, rest)


def _classes(parts: _Parts) -> tuple[str, ...]:
    return tuple(type(module).__qualname__ for module in parts.rest)


def _all_bare(module: nn.Module) -> bool:
    """The stack has ruled out global hooks."""
    for child in module._modules.values():
        if child is not None:
            hooked = child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__
            hooked = hooked or child._backward_hooks or child._backward_pre_hooks
            if child.training or (hooked and not is_bare(child)) or (child._modules and not _all_bare(child)):
                return False
    return True


def _direct(parts: _Parts, x: Tensor, mask: Tensor, bias: Any) -> Any:
    """Nothing has a hook, so each forward is called as it is."""
    heads, projections, mlp = parts.attention, parts.attention._modules, parts.mlp._modules
    bias = heads._bias_table(device=x.device) if bias is None else bias
    normed, shape = parts.first_norm.forward(x), (*x.shape[:2], -1, heads.key_value_proj_dim)
    q, k, v = (projections[name].forward(normed).view(shape).transpose(1, 2) for name in "qkv")
    attended = attend(heads, q, k, v, mask, scaling=heads.scaling, dropout=0.0, position_bias=bias)[0]
    update = projections["o"].forward(attended.flatten(2))
    del normed, q, k, v, attended
    if is_like(update, x) and (fusable := fusable_norm(parts.second_norm, x)):
        normed, x = add_then_normalize(update, x, *fusable)
    else:
        normed = parts.second_norm.forward(x := x + update)
    if "wi" in mlp:
        hidden = mlp["act"].forward(mlp["wi"].forward(normed))
    else:
        code = parts.mlp._fastpatch_plan.activation.code
        hidden = gated_activation(mlp["wi_0"].forward(normed), mlp["wi_1"].forward(normed), code)
    return x + mlp["wo"].forward(hidden), bias, None


class PatchedT5Block(residual.PatchedLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(LEAN) and len(args) >= 3 and (parts := self._ready(args[0])):
            return _direct(parts, *args[:3])
        return super().forward(*args, **kwargs)

    def _ready(self, x: Any) -> _Parts | None:
        # In fp16 stock clamps, and under autocast it casts.
        if not is_plain(x) or x.dtype is torch.float16 or torch.is_autocast_enabled(x.device.type):
            return None
        try:
            parts = _parts(self)
        except KeyError:
            return None
        mlp = parts.mlp._modules
        gated = isinstance(parts.mlp, PatchedMlp) and not parts.mlp.obstacle()
        uncast = all(getattr(m, "weight", x).dtype is x.dtype for m in (parts.second_norm, mlp["wo"]))
        verified = _classes(parts) == self._fastpatch_plan.sublayers
        return (
            parts
            if not parts.attention.is_causal and verified and (gated or "wi" in mlp) and uncast and _all_bare(self)
            else None
        )


def examine(module: Any, findings: Findings) -> Verdict | None:
    try:
        parts = _parts(module)
    except (KeyError, IndexError):
        return None
    if (
        getattr(module, "is_decoder", True)
        or getattr(findings.verdicts.get(parts.attention), "mixin", None) is not PatchedT5Attention
    ):
        return None
    verdict = residual.examine(module, findings)
    if not verdict or not verdict.mixin or not findings.remember(module, _runs_directly, findings):
        return None
    return Verdict("residual", PatchedT5Block, verdict.plan._replace(sublayers=_classes(parts)))


def _runs_directly(block: nn.Module, findings: Findings) -> bool:
    def make_child(path: str, child: nn.Module) -> nn.Module | None:
        if hasattr(child, "out_features") or path.endswith(BIAS_CHILD):
            return None
        twin, verdict = probe.stand_in(child), findings.verdicts.get(child)
        if verdict and verdict.mixin in (PatchedT5Attention, PatchedMlp):
            swap(twin, verdict.mixin, verdict.plan, verdict.kind)
        return twin

    twin = Twin(block, make_child).root
    parts = _parts(twin)
    x = probe.noise(BATCH, LENGTH, parts.attention.o.out_features)
    mask = torch.ones(BATCH, 1, 1, LENGTH, dtype=torch.bool)
    bias = probe.noise(parts.attention.n_heads, 5)
    try:
        stock = probe.run(twin, through=lambda twin: twin.forward(x, mask, bias, **{LEAN: True}))
        ours = probe.run(twin, through=lambda _: _direct(parts, x, mask, bias))
        # With the attention out of the way, the operators show any step that these numbers would not.
        vars(parts.attention)["forward"] = lambda hidden, **_: (hidden, bias, None)
        with probe.OpLog() as log:
            for dtype in (torch.float32, torch.bfloat16):
                probe.run(twin, x.to(dtype), mask, bias)
        log.require_only(_OPERATORS | _IN_STUBS)
    except Unrecognised:
        return False
    return (
        isinstance(stock, tuple)
        and probe.agree(ours[0], stock[0], torch.float16)
        and list(map(id, stock[1:])) == list(map(id, ours[1:]))
    )
