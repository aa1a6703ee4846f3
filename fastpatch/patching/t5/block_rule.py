"""T5 blocks that are shown to be what `t5_paths` runs in their place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.patching.deferred import is_plain
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.twin import BATCH, LENGTH, Twin
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import residual
from fastpatch.patching.rules.mlp import PatchedMlp
from fastpatch.patching.rules.norm import is_rms_verdict
from fastpatch.patching.swap import swap
from fastpatch.patching.t5 import paths as t5_paths
from fastpatch.patching.t5.attention import BIAS_CHILD, LEAN, PatchedT5Attention

_OPERATORS = probe.ARITHMETIC | {"pow", "mean", "rsqrt", "tanh", "gelu", "silu", "relu", "mm", "bernoulli_", "div_"}
_WIDTH = 16  # of the probe's tokens, and of its hidden units


def _shortcut(sublayers: list[t5_paths.Sublayer], args: tuple[Any, ...], cache: Any) -> Any:
    """The block's result, or None if neither path applies."""
    result = t5_paths.encode(sublayers, *args[:3]) if len(sublayers) == 2 and cache is None else None
    return result or t5_paths.run_sublayers(sublayers, *args[:5], cache)  # type: ignore[call-arg]


class PatchedT5Block(residual.PatchedLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sublayers = kwargs.get(LEAN) and len(args) == 6 and self._ready(args[0])
        result = sublayers and _shortcut(sublayers, args, modeling.cache_among(kwargs))
        return result or super().forward(*args, **kwargs)

    def _ready(self, x: Any) -> list[t5_paths.Sublayer] | None:
        if not is_plain(x) or x.dtype is torch.float16 or not x.numel():  # in fp16, stock clamps
            return None
        try:
            sublayers = t5_paths.sublayers_of(self)
            is_verified = t5_paths.skipped_classes(sublayers) == self._fastpatch_plan.sublayers
        except KeyError:
            return None
        return sublayers if is_verified and t5_paths.is_unhooked_inside(self) else None


def examine(module: Any, findings: Findings) -> Verdict | None:
    try:
        sublayers = t5_paths.sublayers_of(module)
        classes = t5_paths.skipped_classes(sublayers)
    except (KeyError, AttributeError):
        return None
    if any(getattr(findings.verdicts.get(x.core), "mixin", None) is not PatchedT5Attention for x in sublayers[:-1]):
        return None
    verdict = residual.examine(module, findings)
    if not verdict or not verdict.mixin or not findings.remember(module, _takes_shortcuts, findings):
        return None
    return Verdict("residual", PatchedT5Block, verdict.plan._replace(sublayers=classes))


def _narrow_twin(block: nn.Module, findings: Findings) -> Any:
    """With real linear layers, but small ones, and another rate for each dropout."""
    heads = t5_paths.sublayers_of(block)[0].core
    inner = heads.n_heads * heads.key_value_proj_dim
    shapes = dict.fromkeys("qkv", (_WIDTH, inner)) | {"o": (inner, _WIDTH)}

    def make_child(path: str, child: nn.Module) -> nn.Module | None:
        if path.endswith(BIAS_CHILD):
            return None
        if hasattr(child, "out_features"):
            inputs, outputs = shapes.get(path.rpartition(".")[2], (_WIDTH, _WIDTH))
            return nn.Linear(inputs, outputs, bias=False, dtype=torch.float32)
        twin, verdict = probe.stand_in(child), findings.verdicts.get(child)
        if verdict and verdict.mixin and (verdict.mixin in (PatchedT5Attention, PatchedMlp) or is_rms_verdict(verdict)):
            swap(twin, verdict.mixin, verdict.plan, verdict.kind)
        if is_rms_verdict(verdict):
            twin._parameters.update(dict.fromkeys(twin._parameters, probe.noise(_WIDTH)))
        for name in {"p", "dropout"} & vars(twin).keys():
            vars(twin)[name] = 0.1 + torch.rand(()).item() / 4
        return twin

    return Twin(block, make_child).root


def _outcome(twin: Any, forward: Callable[..., Any], arguments: list[Any]) -> list[Tensor]:
    """The result, its gradient and what was cached, in a row."""
    torch.default_generator.manual_seed(0)
    x, cache = arguments[0].detach().requires_grad_(), None if arguments[3] is None else modeling.new_cache()
    with torch.enable_grad():
        result = probe.run(twin, (x, *arguments[1:]), cache, through=forward)
        if (
            type(result) is not tuple
            or len(result) != 3
            or result[1] is not arguments[2]
            or result[2] not in (None, ())
        ):
            raise Unrecognised("it returns something other than the hidden states and the biases")
        return [result[0], *torch.autograd.grad(result[0].sin().sum(), x), *modeling.cached_tensors(cache)]


def _takes_shortcuts(block: nn.Module, findings: Findings) -> bool:
    twin = _narrow_twin(block, findings)
    sublayers = t5_paths.sublayers_of(twin)
    masks = [torch.ones(BATCH, length, dtype=torch.bool).tril(1)[:, None, None] for length in (LENGTH, LENGTH + 1)]
    source = probe.noise(BATCH, LENGTH + 1, _WIDTH) if len(sublayers) == 3 else None
    x, bias = probe.noise(BATCH, LENGTH, _WIDTH), probe.noise(sublayers[0].core.n_heads, 5)
    arguments = [x, masks[0], bias, source, masks[1], None]
    keyword = next((p.name for p in probe.parameters_of(block) if p.name in modeling.CACHE_KEYWORDS), "cache")

    def stock(twin: Any, args: Any, cache: Any) -> Any:
        return twin.forward(*args, **{keyword: cache, LEAN: True})

    def ours(twin: Any, args: Any, cache: Any) -> Any:
        return _shortcut(sublayers, args, cache) or stock(twin, args, cache)

    try:
        for training in (False, True):
            for module in twin.modules():
                vars(module)["training"] = training
            found, expected = (_outcome(twin, forward, arguments) for forward in (ours, stock))
            if len(found) != len(expected) or not all(map(probe.agree, found, expected, [torch.float16] * len(found))):
                return False
        # With the attentions out of the way, the operators show any step that these numbers would not.
        for sublayer in sublayers[:-1]:
            vars(sublayer.core)["forward"] = lambda hidden, **_: (hidden, bias, None)
        for dtype in (torch.float32, torch.bfloat16):
            for module in twin.modules():  # not .to(), which FSDP2 overrides
                module._parameters.update({name: x.to(dtype) for name, x in module.named_parameters(recurse=False)})
            with probe.OpLog() as log:
                probe.run(twin, x.to(dtype), *arguments[1:])
            log.require_only(_OPERATORS | {"empty_like"})
    except Unrecognised:
        return False
    return True
