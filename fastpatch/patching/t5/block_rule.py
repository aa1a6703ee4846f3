"""T5 blocks that are shown to be what `paths` runs in their place."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastpatch.compat import modeling
from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.core.dispatch import is_plain_float
from fastpatch.patching.overlay import with_globals
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.draws import restart_private_draws
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, LENGTH, Twin, poison_layer_numbers
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.rules import layer
from fastpatch.patching.rules.mlp import PatchedMlp
from fastpatch.patching.rules.norm import is_rms_verdict
from fastpatch.patching.swap import stock_class
from fastpatch.patching.t5 import paths as t5_paths
from fastpatch.patching.t5.attention import BIAS_CHILD, FUSED, PatchedT5Attention
from fastpatch.patching.t5.stack_rule import bias_twin

_OPERATORS = probe.ARITHMETIC | {"pow", "mean", "rsqrt", "tanh", "gelu", "silu", "relu", "mm", "bernoulli_", "div_"}
_OPERATORS |= {"empty_like"}
_CACHE_OPERATORS = {"lift_fresh", "empty"}
# The dropouts' settings, the config's copy of the block's own flag, and the number in which alike blocks differ.
_FOLLOWED = ("p", "inplace", "is_decoder", modeling.LAYER_INDEX)
_WIDTH = 16  # of the probe's tokens, and of its hidden units


def _shortcut(sublayers: list[t5_paths.Sublayer], args: tuple[Any, ...], cache: Any) -> Any:
    """The block's result, or None if its layers must run."""
    return t5_paths.run_sublayers(sublayers, t5_paths.Inputs(*args[:5]), cache)


class PatchedT5Block(layer.PatchedLayer):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        sublayers = self.training and kwargs.get(FUSED) and len(args) == 6 and self._ready(args[0])
        result = sublayers and _shortcut(sublayers, args, modeling.cache_among(kwargs))
        return result or super().forward(*args, **kwargs)

    def _ready(self, x: Any) -> list[t5_paths.Sublayer] | None:
        if not is_plain_float(x) or x.dtype is torch.float16 or not x.numel():  # in fp16, stock clamps
            return None
        if self._fastpatch_guards.broken(self) or not t5_paths.is_unhooked_inside(self):
            return None
        try:
            return t5_paths.sublayers_of(self)
        except KeyError:  # a part was added or taken away
            return None


def examine(module: nn.Module, findings: Findings) -> Verdict | None:
    if not t5_paths.is_block(module):
        return None
    attentions = [sublayer.core for sublayer in t5_paths.sublayers_of(module)[:-1]]
    if any(getattr(findings.verdicts.get(x), "mixin", None) is not PatchedT5Attention for x in attentions):
        return None
    guards = findings.remember(module, _shortcut_guards, findings)
    return Verdict(layer.KIND, PatchedT5Block, guards=guards) if guards else None


def _narrow_twin(block: nn.Module, findings: Findings) -> Any:
    """A twin with real linear layers, but small ones, and another rate for each dropout."""
    heads = t5_paths.sublayers_of(block)[0].core
    inner = heads.n_heads * heads.key_value_proj_dim
    shapes = dict.fromkeys("qkv", (_WIDTH, inner)) | {"o": (inner, _WIDTH)}

    def make_child(path: str, child: nn.Module) -> nn.Module | None:
        if path.endswith(BIAS_CHILD):
            return bias_twin(block.get_submodule(path.rpartition(".")[0]))
        if hasattr(child, "out_features"):
            inputs, outputs = shapes.get(path.rpartition(".")[2], (_WIDTH, _WIDTH))
            return nn.Linear(inputs, outputs, bias=False, dtype=torch.float32)
        twin, verdict = stand_in(child), findings.verdicts.get(child)
        if verdict and verdict.mixin and (verdict.mixin in (PatchedT5Attention, PatchedMlp) or is_rms_verdict(verdict)):
            replace(verdict, guards=Guards()).swap(twin)  # its settings are about to change
        if is_rms_verdict(verdict):
            twin._parameters.update(dict.fromkeys(twin._parameters, noise(_WIDTH)))
        for name in {"p", "dropout"} & vars(twin).keys():
            vars(twin)[name] = 0.1 + torch.rand(()).item() / 4
        return twin

    return Twin(block, make_child).root


def _outcome(twin: Any, forward: Callable[..., Any], arguments: list[Any]) -> list[Tensor]:
    """The result, the bias, the gradient and what was cached, in a row."""
    restart_private_draws()
    x, cache = arguments[0].detach().requires_grad_(), None if arguments[3] is None else modeling.new_cache()
    with torch.enable_grad():
        result = probe.run(twin, (x, *arguments[1:]), cache, through=forward)
        if (
            type(result) is not tuple
            or len(result) != 3
            or (arguments[2] is not None and result[1] is not arguments[2])
            or result[2] not in (None, ())
        ):
            raise Unrecognised("it returns something other than the hidden states and the biases")
        biases = [] if type(result[1]) is tuple else [result[1]]
        return [result[0], *biases, *torch.autograd.grad(result[0].sin().sum(), x), *modeling.cached_tensors(cache)]


def _shortcut_guards(block: nn.Module, findings: Findings) -> Guards | None:
    """Guards under which the shortcuts may replace the block's code, or None if they may not."""
    twin = _narrow_twin(block, findings)
    sublayers = t5_paths.sublayers_of(twin)
    masks = [torch.ones(BATCH, length, dtype=torch.bool).tril(1)[:, None, None] for length in (LENGTH, LENGTH + 1)]
    source = noise(BATCH, LENGTH + 1, _WIDTH) if len(sublayers) == 3 else None
    arguments = [noise(BATCH, LENGTH, _WIDTH), masks[0], noise(sublayers[0].core.n_heads, 5), source, masks[1], None]
    keyword = next((p.name for p in probe.parameters_of(block) if p.name in modeling.CACHE_KEYWORDS), "cache")
    try:
        _compare_with_stock(twin, arguments, keyword)
        trace = _require_known_steps(twin, arguments, keyword)
        require_settled(trace, fixed=modeling.CACHE_KEYWORDS)  # the shortcuts take only a cache that is empty
        names = {inner: name for name, inner in block.named_modules()}
        attentions = [names[sublayer.core] for sublayer in t5_paths.sublayers_of(block)[:-1]]
        return guards_for(
            block, trace, stepped_over=t5_paths.skipped_paths(block), patched=attentions, followed=_FOLLOWED
        )
    except Unrecognised:
        return None


def _compare_with_stock(twin: nn.Module, arguments: list[Any], keyword: str) -> None:
    def forward_as_stock(twin: Any, args: Any, cache: Any) -> Any:
        return twin.forward(*args, **{keyword: cache, FUSED: True})

    def ours(twin: Any, args: Any, cache: Any) -> Any:
        return _shortcut(t5_paths.sublayers_of(twin), args, cache) or forward_as_stock(twin, args, cache)

    as_first_block = [*arguments[:2], None, *arguments[3:]]
    for training, given in ((False, arguments), (True, arguments), (False, as_first_block)):
        for module in twin.modules():
            vars(module)["training"] = training
        expected, found = (_outcome(twin, forward, given) for forward in (forward_as_stock, ours))
        if len(found) != len(expected) or not all(map(probe.agree, found, expected, [torch.float16] * len(found))):
            raise Unrecognised("the shortcuts would change its results")


class _NoAttention:
    """A table of attention functions whose one function only hands the queries on."""

    @staticmethod
    def get_interface(*_: object) -> Callable[..., Any]:
        return lambda module, q, *args, **kwargs: (q.transpose(1, 2), None)


def _require_known_steps(twin: Any, arguments: list[Any], keyword: str) -> Trace:
    """Lists the operators of all the code that the shortcuts replace, which shows a step that numbers would not."""
    for sublayer in t5_paths.sublayers_of(twin)[:-1]:
        forward = with_globals(stock_class(sublayer.core).forward, (modeling.ATTENTION_TABLE, _NoAttention))
        vars(sublayer.core)["forward"] = functools.partial(forward, sublayer.core)
    x, mask, bias, source, source_mask, _ = arguments
    trace = Trace()

    def run(dtype: torch.dtype, *, training: bool, cache: Any = None) -> None:
        for module in twin.modules():  # not .to(), which FSDP2 overrides
            vars(module)["training"] = training
            module._parameters.update({name: x.to(dtype) for name, x in module.named_parameters(recurse=False)})
        encoded = None if source is None else source.to(dtype)
        with probe.OpLog() as log, trace:
            probe.run(twin, x.to(dtype), mask, bias, encoded, source_mask, bias, **{keyword: cache})
        log.require_only(_OPERATORS | (set() if cache is None else _CACHE_OPERATORS))

    run(torch.float32, training=False, cache=None if source is None else modeling.new_cache())
    poison_layer_numbers(twin)
    run(torch.float32, training=True)
    run(torch.bfloat16, training=True)
    return trace
