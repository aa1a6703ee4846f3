"""T5-style stacks, whose attention adds a bias that depends only on the distance between tokens."""

import inspect
from typing import Any

import torch
from torch import nn

from fastpatch.compat import modeling
from fastpatch.ops.attention.flash import MAX_BIAS_RADIUS
from fastpatch.patching.overlay import globals_used
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.twin import BATCH, Twin
from fastpatch.patching.probing.verdict import Findings, Unrecognised, Verdict
from fastpatch.patching.swap import stock_class, swap
from fastpatch.patching.t5.attention import BIAS_CHILD, PatchedT5Attention, go_lean, is_attention, lean_arguments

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
        radius = max(findings.remember(attention, _radius) for attention in attentions)
        _compare_with_stock(module, radius)
    except Unrecognised as error:
        findings.verdicts.update(dict.fromkeys(attentions, Verdict("attention", reason=str(error))))
        return None
    findings.verdicts.update(dict.fromkeys(attentions, Verdict("attention", PatchedT5Attention, radius)))
    return Verdict("attention", pre_hook=go_lean)


def _bias_twin(attention: Any) -> nn.Module:
    """An embedding, also where the real one is wrapped or offloaded."""
    return nn.Embedding.from_pretrained(probe.noise(*attention.get_submodule(BIAS_CHILD).weight.shape))


def _radius(attention: Any) -> int:
    used = globals_used(stock_class(attention).forward)
    if modeling.ATTENTION_TABLE not in used or modeling.EAGER_ATTENTION not in used:
        raise Unrecognised("it does not go through transformers' attention interface")
    twin = Twin(attention, lambda path, _: _bias_twin(attention) if path == BIAS_CHILD else None).root
    _require_plain_softmax(twin, used[modeling.EAGER_ATTENTION])
    if not attention.has_relative_attention_bias:
        return 0

    def bias(queries: int, keys: int, past: int) -> torch.Tensor:
        def compute(twin: Any) -> torch.Tensor:
            return twin.compute_bias(queries, keys, past_seen_tokens=past)[0]

        return probe.run(twin, through=compute)

    reach = 4 * MAX_BIAS_RADIUS
    line = bias(1, 2 * reach + 1, reach)[:, 0]
    changes = (line[:, 1:] != line[:, :-1]).any(0).nonzero() - reach
    # A GPU's logarithm may put a bucket's edge one token further out.
    radius = int(changes.abs().max()) + 2 if len(changes) else 0
    if radius > MAX_BIAS_RADIUS:
        raise Unrecognised(f"its bias still changes beyond {MAX_BIAS_RADIUS} tokens")
    for past in (0, 37, 2**24):
        distance = torch.arange(90) - torch.arange(past, past + 50)[:, None]
        if not torch.equal(bias(50, 90, past), line[:, distance.clamp(-radius, radius) + reach]):
            raise Unrecognised("its bias depends on more than the distance between tokens")
    return radius


def _require_plain_softmax(twin: nn.Module, eager: Any) -> None:
    q, k, v, mask, bias = probe.noise(5, 2, 2, 4, 4)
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
        return probe.stand_in(child) if any(map(is_attention, child.modules())) else None

    twin, config = Twin(stack, make_child).root, modeling.eager_copy(stack.config)
    for child in twin.children():
        if isinstance(child, nn.ModuleList):
            del child[_PROBED_BLOCKS:]
    for module in twin.modules():
        if "config" in vars(module):
            vars(module)["config"] = config

    width = getattr(config, "hidden_size", 16)
    arguments: dict[str, Any] = {
        "inputs_embeds": probe.noise(BATCH, 7, width),
        "attention_mask": torch.ones(BATCH, 7).triu().flip(1),
    }
    if getattr(stack, "is_decoder", False):
        arguments["encoder_hidden_states"] = probe.noise(BATCH, 6, width)
        arguments["encoder_attention_mask"] = torch.ones(BATCH, 6).triu()
    quiet: dict[str, Any] = {"use_cache": False, "output_attentions": False, "output_hidden_states": False}
    stock = probe.run(twin, **arguments, **quiet)[0]
    for module in filter(is_attention, twin.modules()):
        swap(module, PatchedT5Attention, radius, "attention")
    ours = probe.run(twin, through=lambda twin: twin.forward(**lean_arguments(twin, arguments) or {}, **quiet))[0]
    if not probe.agree(ours, stock, torch.float16):
        raise Unrecognised("going by its is_causal flags and key masks would change its results")
