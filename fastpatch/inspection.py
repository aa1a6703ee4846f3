"""patch_report: what was swapped, what was not, and why. Read from the live modules, so it cannot go stale."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fastpatch.compat import modeling, other_libraries
from fastpatch.generation.entry import installed_on
from fastpatch.graphs.outcome import Outcome
from fastpatch.ops.attention.flash import attention_fallback
from fastpatch.ops.core import library
from fastpatch.patching.left_stock import left_stock
from fastpatch.patching.loss import forward as loss_forward
from fastpatch.patching.loss import rule as loss
from fastpatch.patching.programs.entry import histories
from fastpatch.patching.programs.history import LayerHistory
from fastpatch.patching.report import REPLAY_OFF, Entry, PatchReport, Programs
from fastpatch.patching.rules.attention import PatchedAttention
from fastpatch.patching.rules.mlp import ActivationOfMlp
from fastpatch.patching.swap import ENTRY, Patched, has_foreign_forward
from fastpatch.sparse.rule import SparseLayer, densities
from fastpatch.verdicts import replays_of


def patch_report(model: Any) -> PatchReport:
    """Says what replays, which modules run on fastpatch now, and which do not. Prints as a short table."""
    model = as_module(model)
    patched, skipped, bypassed = [], [], loss_forward.bypassed_heads(model)
    for name, module in model.named_modules():
        if ENTRY not in vars(module) or isinstance(module, ActivationOfMlp):
            continue
        kind, reason = vars(module)[ENTRY]
        if isinstance(module, Patched):
            reason = "its forward was replaced on the instance" if has_foreign_forward(module) else module.obstacle()
            reason = reason or (
                "the model's forward was replaced, as by a trainer's own loss" if module in bypassed else None
            )
        if reason:
            skipped.append(Entry(name, kind, reason))
        elif kind == loss.KIND and module not in loss.last_obstacles:
            patched.append(Entry(name, kind, "has not run: no training call with labels has reached it"))
        else:
            patched.append(Entry(name, kind, f"runs as {module._get_name()}{_note(module, kind)}"))
    quantized_heads = loss_forward.quantized_heads(model)
    skipped += [Entry(name, loss.KIND, loss.NOT_PLAIN) for name, x in model.named_modules() if x in quantized_heads]
    generate = next(filter(None, map(installed_on, model.modules())), None)
    last = generate.history.last if generate else Outcome(reason=REPLAY_OFF)
    (backend, backend_reason), (prefill_density, decode_density) = _backend(model), densities(model)
    return PatchReport(
        patched=patched,
        skipped=skipped,
        backend=backend,
        backend_reason=backend_reason,
        replayed=last.steps > 0,
        replay_reason=str(last),
        prefill_density=prefill_density,
        decode_density=decode_density,
        replays=replays_of(model),
        left_stock=list(left_stock(model)),
        programs=programs_of(layer_histories(model)),
    )


def layer_histories(model: nn.Module) -> list[LayerHistory]:
    """Those of the outermost modules that have one. A layer's parts get programs only if the layer has none."""
    if history := histories.get(model):
        return [history]
    return list(dict.fromkeys(history for child in model.children() for history in layer_histories(child)))


def programs_of(found: list[LayerHistory]) -> Programs:
    refused = Counter(history.reason for history in found if history.reason)
    padded = Counter(history.why_padded for history in found if history.why_padded)
    calls, served, packed = (sum(getattr(x, name) for x in found) for name in ("calls", "served", "packed"))
    return Programs(calls, served, dict(refused), packed, dict(padded))


def _note(module: nn.Module, kind: str) -> str:
    """What of a patched module stays stock by design, of which the ops give no warning."""
    if isinstance(module, PatchedAttention) and module._fastpatch_plan:
        return f", with only SDPA replaced, as {module._fastpatch_plan}"
    weight = next((x for x in module.parameters() if x.is_cuda and x.is_floating_point()), None)
    if kind != "attention" or weight is None:
        return ""
    if isinstance(module, SparseLayer) and weight.dtype is torch.float32:
        return ", around SDPA, as the sparse kernels need float16 or bfloat16"
    head_size = getattr(module, "head_dim", None) or getattr(module, "key_value_proj_dim", 8)
    fallback = attention_fallback(weight.dtype, weight.device, head_size)
    return f", around SDPA, as {fallback}" if fallback else ""


def as_module(model: Any) -> nn.Module:
    """A pipeline of transformers stands for its model. One of diffusers has its models under their names."""
    if modeling.is_pipeline(model):
        model = model.model
    elif parts := other_libraries.models_of_pipeline(model):
        model = nn.Module()
        model._modules.update(parts)
    check_module(model)
    return model


def check_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        parts = [f".{name}" for name, x in getattr(model, "__dict__", {}).items() if isinstance(x, nn.Module)]
        hint = f"; pass its {' or '.join(parts)}" if parts else ""
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}{hint}")


def gpu_problem(indices: Iterable[int]) -> str | None:
    """None if kernels can run on one of these GPUs."""
    problems = [library.device_problem(index) for index in indices]
    if None in problems:
        return None
    return problems[0] if problems else library.load_problem() or "torch sees no CUDA GPU"


def _backend(model: nn.Module) -> tuple[str, str]:
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    # Offloaded weights sit on the meta device, and accelerate's hook knows where they run.
    runs_on = (getattr(vars(module).get("_hf_hook"), "execution_device", None) for module in model.modules())
    devices.update(torch.device(device) for device in runs_on if device is not None)
    gpus = sorted({device.index or 0 for device in devices if device.type == "cuda"})
    if not gpus:
        places = ", ".join(sorted({device.type for device in devices})) or "no device"
        problem = library.load_problem()
        return "torch", f"the weights are on {places}, not on a CUDA GPU" + (f", and {problem}" if problem else "")
    if problem := gpu_problem(gpus):
        return "torch", problem
    return "cuda", torch.cuda.get_device_name(gpus[0])
