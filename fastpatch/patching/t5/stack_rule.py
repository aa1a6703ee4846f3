"""T5-style stacks, whose attention adds a bias that depends only on the distance between tokens."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fastpatch.compat import modeling
from fastpatch.guards.patches import Guards
from fastpatch.guards.trace import Trace
from fastpatch.ops.attention.flash import MAX_BIAS_RADIUS
from fastpatch.patching.overlay import globals_used
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.branches import require_settled
from fastpatch.patching.probing.reads import guards_for
from fastpatch.patching.probing.stand_in import noise, stand_in
from fastpatch.patching.probing.twin import BATCH, Twin, poison_layer_numbers
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.swap import stock_class, swap
from fastpatch.patching.t5.attention import (
    BIAS_CHILD,
    PatchedT5Attention,
    buckets_by_distance,
    choose_path,
    fused_arguments,
    is_attention,
)

_PROBED_BLOCKS = 2  # one that makes the bias, and one that is handed it


def examine(module: Any, findings: Findings) -> Verdict | None:
    """Judges a stack, and with it the attentions inside."""
    if is_attention(module):
        return Verdict("attention", reason="it is not in a stack like T5's")
    lists = [child for child in module.children() if isinstance(child, nn.ModuleList)]
    attentions = [inner for child in lists for inner in child.modules() if is_attention(inner)]
    if not attentions or not modeling.is_model(module):
        return None
    try:
        if lack := modeling.lacks(*modeling.ATTENTION_INTERFACE) or modeling.lacks_cache_layout():
            raise Unrecognised(lack)
        judged = {attention: findings.remember(attention, _judge) for attention in attentions}
        radius = max(verdict.plan for verdict in judged.values())
        _compare_with_stock(module, radius)
    except Unrecognised as error:
        findings.verdicts.update(dict.fromkeys(attentions, Verdict("attention", reason=str(error))))
        return None
    findings.verdicts.update({attention: replace(verdict, plan=radius) for attention, verdict in judged.items()})
    return Verdict("attention", pre_hook=choose_path)


def _bias_twin(attention: Any) -> nn.Module:
    """A random bias embedding, also where the real one is wrapped or offloaded."""
    return nn.Embedding.from_pretrained(noise(*attention.get_submodule(BIAS_CHILD).weight.shape))


def _judge(attention: Any) -> Verdict:
    """A verdict for one attention, whose plan is the radius of its own bias."""
    used = globals_used(stock_class(attention).forward)
    if modeling.ATTENTION_TABLE not in used or modeling.EAGER_ATTENTION not in used:
        raise Unrecognised("it does not go through transformers' attention interface")
    twin = Twin(attention, lambda path, _: _bias_twin(attention) if path == BIAS_CHILD else None).root
    poison_layer_numbers(twin)
    with Trace() as trace:
        _require_plain_softmax(twin, used[modeling.EAGER_ATTENTION])
        radius = _radius(twin) if attention.has_relative_attention_bias else 0
    require_settled(trace)
    guards = guards_for(attention, trace, forward_globals=[modeling.EAGER_ATTENTION])
    return Verdict("attention", PatchedT5Attention, radius, guards=guards)


def _radius(twin: Any) -> int:
    """The distance from which the bias stays the same."""

    def bias(queries: int, keys: int, past: int) -> torch.Tensor:
        return probe.run(twin, queries, keys, through=type(twin).compute_bias, past_seen_tokens=past)[0]

    reach = 4 * MAX_BIAS_RADIUS
    line = bias(1, 2 * reach + 1, reach)[:, 0]
    changes = (line[:, 1:] != line[:, :-1]).any(0).nonzero() - reach
    # A GPU's logarithm may put a bucket's edge one token further out.
    radius = int(changes.abs().max()) + 2 if len(changes) else 0
    if radius > MAX_BIAS_RADIUS:
        raise Unrecognised(f"its bias still changes beyond {MAX_BIAS_RADIUS} tokens")
    with probe.stock_may_fail():
        buckets, rows = buckets_by_distance(twin, radius, line.device), twin.get_submodule(BIAS_CHILD).weight
    is_index = buckets.dtype is torch.int64 and 0 <= buckets.min() <= buckets.max() < len(rows)
    if not is_index or not torch.equal(rows[buckets].T, line[:, reach - radius : reach + radius + 1]):
        raise Unrecognised("its bias is more than a row of its embedding")
    for past in (0, 37, 2**24):
        distance = torch.arange(90) - torch.arange(past, past + 50)[:, None]
        if not torch.equal(bias(50, 90, past), line[:, distance.clamp(-radius, radius) + reach]):
            raise Unrecognised("its bias depends on more than the distance between tokens")
    return radius


def _require_plain_softmax(twin: nn.Module, eager: Any) -> None:
    q, k, v, mask, bias = noise(5, 2, 2, 4, 4)
    if list(inspect.signature(eager).parameters)[5:] != ["scaling", "dropout", "position_bias", "kwargs"]:
        raise Unrecognised("its attention function takes other settings than T5's")
    with probe.OpLog() as log:
        probe.run(twin, q, k, v, mask, through=eager, scaling=1.0, position_bias=bias)
    log.require_only(probe.ARITHMETIC | {"bmm", "_softmax"})


def _compare_with_stock(stack: Any, radius: int) -> None:
    """Runs the first blocks both ways, which shows that masks, causality, the bias and our keyword all arrive."""

    def make_child(path: str, child: nn.Module) -> nn.Module | None:
        if path.endswith(BIAS_CHILD):
            return _bias_twin(stack.get_submodule(path.rpartition(".")[0]))
        return stand_in(child) if any(map(is_attention, child.modules())) else None

    twin, config = Twin(stack, make_child).root, modeling.eager_copy(stack.config)
    for child in twin.children():
        if isinstance(child, nn.ModuleList):
            del child[_PROBED_BLOCKS:]
    for module in twin.modules():
        if "config" in vars(module):
            vars(module)["config"] = config

    width = getattr(config, "hidden_size", 16)
    arguments: dict[str, Any] = {
        "inputs_embeds": noise(BATCH, 7, width),
        "attention_mask": torch.ones(BATCH, 7).triu().flip(1),
    }
    if getattr(stack, "is_decoder", False):
        arguments["encoder_hidden_states"] = noise(BATCH, 6, width)
        arguments["encoder_attention_mask"] = torch.ones(BATCH, 6).triu()
    quiet: dict[str, Any] = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}
    stock = probe.run(twin, **arguments, **quiet)[0]
    for module in filter(is_attention, twin.modules()):
        swap(module, PatchedT5Attention, plan=radius, kind="attention", guards=Guards())
    try:
        ours = probe.run(twin, **fused_arguments(twin, arguments) or {}, **quiet)[0]
    except (IndexError, RuntimeError, ValueError) as error:  # its code may have reshaped our masks or our table
        raise Unrecognised(f"its masks or bias do not reach the attention as they were given ({error})") from error
    if not probe.agree(ours, stock, torch.float16):
        raise Unrecognised("going by its is_causal flags and key masks would change its results")
