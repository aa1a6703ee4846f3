"""patch_model and unpatch_model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from fastpatch.compat.formats import compressed
from fastpatch.generation import entry
from fastpatch.inspection import as_module, gpu_problem
from fastpatch.ops.core.checks import check_bool, check_choice
from fastpatch.ops.core.garbage import without_garbage_collection
from fastpatch.ops.sparse.config import SparseAttentionConfig, as_config
from fastpatch.passes import entry as passes
from fastpatch.patching import methods
from fastpatch.patching.limits import LIMITED_KINDS
from fastpatch.patching.loss import forward as loss_forward
from fastpatch.patching.loss import rule as loss
from fastpatch.patching.padding import forward as padding
from fastpatch.patching.probing import probe
from fastpatch.patching.probing.verdict import Findings, Verdict, is_scripted
from fastpatch.patching.rules import KINDS, RULES, attention, layer, quantized
from fastpatch.patching.rules.mlp import ActivationOfMlp
from fastpatch.patching.swap import ENTRY, all_or_nothing, can_swap, has_foreign_forward, restore
from fastpatch.sparse import rule as sparse

Model = TypeVar("Model")  # a module or a pipeline
Names = str | Iterable[str] | None
USES = entry.GENERATE, passes.FORWARD, passes.TRAINING


def patch_model(
    model: Model,
    *,
    kinds: Names = None,
    include: Names = None,
    exclude: Names = None,
    cuda_graphs: bool | str | Iterable[str] = True,
    sparse_attention: SparseAttentionConfig | bool | None = None,
    fused_loss: bool = False,
    skip_padding: bool = False,
    strict: bool = False,
) -> Model:
    """Swaps, in place, each module that is shown to compute what one of ours does. Returns `model`.

    It takes any module, or a pipeline of transformers or diffusers.

    `kinds` limits the kinds of patch and of decode kernel. `include` and `exclude` are globs over module names, and
    cover a matching module's descendants. `cuda_graphs` says what is replayed: any of "generate", "forward" and
    "training". True means all three, and False none. `sparse_attention`, True or a SparseAttentionConfig, makes
    attention on long texts approximate. With `fused_loss=True`, a training call with labels never holds all the logits,
    and returns None for them. With `skip_padding=True`, hidden states are zeros at pad positions, which need not be
    computed. `strict=True` raises RuntimeError if the CUDA library, or a GPU that it supports, is missing. A second
    call replaces the first. If this raises, the model is as it was.
    """
    root = as_module(model)
    chosen_kinds = KINDS if kinds is None else _strings("kinds", kinds)
    for kind in chosen_kinds:
        check_choice("kinds", kind, KINDS)
    included = set(root.modules()) if include is None else _matching(root, "include", include)
    selected = included - _matching(root, "exclude", () if exclude is None else exclude)
    uses = _uses(cuda_graphs)
    is_dense = sparse_attention is None or sparse_attention is False
    config = None if is_dense else as_config("sparse_attention", sparse_attention)
    check_bool("fused_loss", fused_loss)
    check_bool("skip_padding", skip_padding)
    check_bool("strict", strict)
    if strict and (problem := gpu_problem(range(torch.cuda.device_count()))):
        raise RuntimeError(f"strict=True, but fastpatch cannot run its kernels: {problem}")

    verdicts = _examine(root)
    dense_reasons = sparse.add_to(verdicts, root, config) if config else []
    if fused_loss:
        loss.add_to(verdicts, root)
    verdicts = _narrow(verdicts, (*chosen_kinds, loss.KIND), selected)
    quantized.all_or_none(verdicts, root)
    if config:
        _require_a_sparse_layer(verdicts, dense_reasons)
    if skip_padding:
        padding.require_a_base_model(root)
    with all_or_nothing(root):
        replaced = _undo(root)
        for module, verdict in verdicts.items():
            _apply(verdict, module)
        for module in root.modules():
            if entry.GENERATE in uses:
                entry.install(module)
            if module not in selected or set(chosen_kinds) != set(KINDS):
                vars(module)[LIMITED_KINDS] = frozenset(chosen_kinds if module in selected else ())
            if fused_loss:
                loss_forward.install(module)
        passes.install(root, uses)
        if skip_padding:
            padding.install(root)
        quantized.keep_packed(root)
    for method in replaced:
        method.release()
    quantized.adopt(root)
    return model


def unpatch_model(model: Model) -> Model:
    """Makes `model` exactly the stock model again, and returns it."""
    root = as_module(model)
    with all_or_nothing(root):
        removed = _undo(root)
    for method in removed:
        method.release()
    return model


def _apply(verdict: Verdict, module: nn.Module) -> None:
    if verdict.pre_hook:
        if not verdict.reason:
            module.register_forward_pre_hook(verdict.pre_hook, with_kwargs=True)
    elif verdict.mixin is None or verdict.reason:
        vars(module)[ENTRY] = verdict.kind, verdict.reason
    else:
        verdict.swap(module)


def _undo(model: nn.Module) -> list[methods.Method]:
    """Takes every patch off, and returns our methods, which still hold their memory."""
    detached: list[methods.Method] = [*passes.installed_in(model)]  # which another's wrapper may cover
    for module in model.modules():
        restore(module)
        for name in LIMITED_KINDS, padding.SKIPS_PADDING:
            vars(module).pop(name, None)
        detached += methods.detach_all(module)
    compressed.put_hooks_back(model)
    return detached


def _require_a_sparse_layer(verdicts: dict[nn.Module, Verdict], dense_reasons: list[str]) -> None:
    reasons = [x.reason for x in verdicts.values() if x.mixin and issubclass(x.mixin, sparse.SparseLayer)]
    if None not in reasons:
        cause = "; ".join(dict.fromkeys(map(str, reasons + dense_reasons)))
        cause = cause or "none is self-attention that goes through SDPA in a way that we can follow"
        raise ValueError(f"sparse_attention: expected a model with a layer that can use it, got none ({cause})")


def _uses(cuda_graphs: Any) -> Sequence[str]:
    if isinstance(cuda_graphs, bool):
        return USES if cuda_graphs else ()
    if not isinstance(cuda_graphs, Iterable):
        raise TypeError(
            f"cuda_graphs: expected True, False or any of {', '.join(map(repr, USES))}, got {cuda_graphs!r}"
        )
    uses = _strings("cuda_graphs", cuda_graphs)
    for use in uses:
        check_choice("cuda_graphs", use, USES)
    return uses


def _strings(name: str, value: Any) -> list[str]:
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in values):
        raise TypeError(f"{name}: expected a string or a list of strings, got {value!r}")
    return values


def modules_named(model: nn.Module, glob: str) -> list[nn.Module]:
    """The modules whose names match a glob of `include` or `exclude`."""
    return [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, glob)]


def _matching(model: nn.Module, argument: str, globs: Names) -> set[nn.Module]:
    matched: set[nn.Module] = set()
    for glob in _strings(argument, globs):
        if not (roots := modules_named(model, glob)):
            *_, (example, _) = model.named_modules(remove_duplicate=False)
            raise ValueError(
                f"{argument}: expected a glob that matches a module name such as {example!r}, got {glob!r}"
            )
        matched.update(module for root in roots for module in root.modules())
    return matched


def _examine(model: nn.Module) -> dict[nn.Module, Verdict]:
    findings, modules = Findings(), [module for module in model.modules() if not is_scripted(module)]
    with without_garbage_collection(), probe.sandbox():
        for rule in RULES:
            for module in modules:
                if module not in findings.verdicts and (verdict := rule(module, findings)):
                    findings.verdicts[module] = verdict
        attention.add_to(findings, modules)
        layer.add_to(findings, model)
    return findings.verdicts


def _narrow(
    verdicts: dict[nn.Module, Verdict], kinds: Iterable[str], selected: set[nn.Module]
) -> dict[nn.Module, Verdict]:
    """Adds the reasons that come from the caller's options and from what others have done to a module."""
    narrowed: dict[nn.Module, Verdict] = {}
    for module, verdict in verdicts.items():
        reason = verdict.reason
        if verdict.kind not in kinds:
            reason = "its kind was not asked for"
        elif verdict.pre_hook:  # it serves the modules inside
            reason = "left out by include or exclude" if selected.isdisjoint(module.modules()) else None
        elif module not in selected:
            reason = "left out by include or exclude"
        elif has_foreign_forward(module) and not compressed.has_known_forward(module):
            reason = "its forward was replaced on the instance"
        elif parametrize.is_parametrized(module):
            reason = "it is parametrized"
        elif verdict.mixin and not can_swap(module):
            reason = "its class has a base with slots before nn.Module, which Python cannot swap"
        if not (reason and verdict.mixin is ActivationOfMlp):  # The report gives the reason for its MLP alone.
            narrowed[module] = replace(verdict, reason=reason)
    return narrowed
