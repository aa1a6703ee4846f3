"""verify: holds a patched model to the accuracy rule, on the caller's inputs."""

import bisect
import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fastpatch.compat import formats, modeling, packed_experts
from fastpatch.compat.formats import compressed
from fastpatch.generation import forcing
from fastpatch.generation.entry import installed_on
from fastpatch.graphs import closeness
from fastpatch.inspection import check_module
from fastpatch.ops.core.checks import REAL_TYPES
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.patcher import patch_model, unpatch_model
from fastpatch.patching.limits import LIMITED_KINDS
from fastpatch.patching.swap import ENTRY, Patched, restore
from fastpatch.pickles import pickled_as

FEWEST_VALUES = 4096  # with fewer, chance decides which error is the larger
_TOKEN_INPUTS = frozenset({"input_ids", "inputs_embeds"})


@pickled_as("Verification")
@dataclass(frozen=True)
class Verification:
    """Errors are relative L2 errors against a run in higher precision."""

    passed: bool
    stock_error: float
    patched_error: float
    allowed_error: float
    token_agreement: float | None  # the share of positions with stock's top logit; None without enough logits
    first_difference: str | None  # the module whose patch first takes the error past what is allowed
    # For the steps of generate, on the decode kernels: the median position's errors. None if no step was judged.
    decode_error: float | None = None
    allowed_decode_error: float | None = None

    def __bool__(self) -> bool:
        return self.passed


class _Output(NamedTuple):
    values: Tensor
    are_logits: bool


def verify(
    model: nn.Module, inputs: Mapping[str, Any], *, reference_device: torch.device | str | None = None
) -> Verification:
    """Runs `model(**inputs)` in eval mode: stock, patched, and stock in higher precision. The model is not changed.

    If the model can generate from those inputs, a few decode steps are judged too, along the tokens that stock picks.
    A patched model is judged as it is, and any other with patch_model's defaults. The higher precision needs a copy of
    the weights at twice their size, on `reference_device` if one is given.
    """
    check_module(model)
    _check_inputs(model, inputs)
    _check_weights(model)
    precision = closeness.precision_of(model)
    wider = torch.float64 if precision is torch.float32 else torch.float32
    patched = _twin(model)
    if not any(ENTRY in vars(module) for module in patched.modules()):
        patch_model(patched)
    (stock, has_logits), backbones = _run_stock(model, inputs)
    if stock.numel() < FEWEST_VALUES:
        given = _run(_stock_twin(model), inputs).values.numel()
        raise ValueError(f"inputs: expected enough for {FEWEST_VALUES} output values, got {given}")
    count = forcing.count_tokens(patched, inputs)
    stock_steps = _stock_steps(model, inputs, count)
    with _widened(model, inputs, wider, reference_device) as (wide, wide_inputs):
        exact = _run(wide, wide_inputs, backbones).values.to(wider)
        exact_steps = forcing.step_logits(wide, wide_inputs, count, stock_steps) if stock_steps else []
    del wide
    if not (stock.isfinite().all() and exact.isfinite().all()):
        raise ValueError(f"model: expected finite output from stock, in {precision} and wider, got inf or NaN")

    def is_forward_wrong(twin: nn.Module) -> bool:
        return not closeness.error(_run(twin, inputs, backbones).values, exact) <= allowed

    def decode_error(twin: nn.Module) -> float:
        for method in filter(None, map(installed_on, twin.modules())):
            method.graphs.checks_fusion = False  # or a fault would only send the steps to the unfused operators
        return _median_error(forcing.step_logits(twin, inputs, count, stock_steps), exact_steps)

    ours, stock_error = _run(patched, inputs, backbones).values, closeness.error(stock, exact)
    error, allowed = closeness.error(ours, exact), closeness.allowed_error(stock_error, precision)
    passed = error <= allowed
    culprit = None if passed else _first_difference(patched, is_forward_wrong)
    agreement = float((ours.argmax(-1) == stock.argmax(-1)).double().mean()) if has_logits else None
    if not stock_steps:
        return Verification(passed, stock_error, error, allowed, agreement, culprit)
    in_steps = decode_error(patched)
    allowed_in_steps = closeness.allowed_error(_median_error(stock_steps, exact_steps), precision)
    if passed and not in_steps <= allowed_in_steps:
        passed = False
        culprit = _first_difference(patched, lambda twin: not decode_error(twin) <= allowed_in_steps, True)
    return Verification(passed, stock_error, error, allowed, agreement, culprit, in_steps, allowed_in_steps)


def _stock_steps(model: nn.Module, inputs: Mapping[str, Any], count: int) -> list[Tensor]:
    """Empty if there is nothing to judge, as when generate does not take what the forward does."""
    try:
        steps = forcing.step_logits(_stock_twin(model), inputs, count) if count else []
    except (TypeError, ValueError):
        return []
    return steps if len(steps) > 1 else []


def _median_error(steps: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """Over all rows of all steps after the prompt's. In so few, one tie between experts would decide a mean."""
    pairs = zip(torch.cat(list(steps[1:])), torch.cat(list(exact[1:])), strict=True)
    return float(torch.tensor([closeness.error(*pair) for pair in pairs], device="cpu").median())


def _first_difference(patched: nn.Module, is_wrong: Callable[[nn.Module], bool], in_steps: bool = False) -> str | None:
    """The module whose patch, or whose decode kernels, first take the error past what is allowed.

    Hooks would make the fusions stand down, so the search takes patches away instead.
    """
    names = list(_names_from_inside(patched))
    changes = [(name, _without_patch) for name in names if isinstance(patched.get_submodule(name), Patched)]
    changes += [(name, _without_fusions) for name in names if in_steps]

    def is_wrong_with(count: int) -> bool:
        partial = _twin(patched)
        for name, undo in changes[count:]:
            undo(partial.get_submodule(name))
        return is_wrong(partial)

    return changes[bisect.bisect_left(range(1, len(changes)), True, key=is_wrong_with)][0] if changes else None


def _without_patch(module: nn.Module) -> None:
    restore(module)
    if packed_experts.is_packed(module):
        packed_experts.run_dequantized(module)
    for layer, known in formats.layers_of(module):
        if layer is module and not known.has_own_kernel:
            formats.run_dequantized(layer, known)


def _without_fusions(module: nn.Module) -> None:
    vars(module)[LIMITED_KINDS] = frozenset()


def count_values(model: nn.Module, inputs: Mapping[str, Any]) -> int:
    """How many values `verify` would judge."""
    return _run_stock(model, inputs)[0].values.numel()


def _check_inputs(model: nn.Module, inputs: Any) -> None:
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs: expected a mapping of forward's arguments, got {type(inputs).__name__}")
    try:
        inspect.signature(type(model).forward).bind(model, **inputs)
    except TypeError as error:
        part = next((name for name, module in model.named_modules() if modeling.is_model(module)), None)
        hint = f"; to verify its transformers model, pass model.get_submodule({part!r})" if part else ""
        raise TypeError(f"inputs: expected the arguments of {type(model).__name__}.forward ({error}){hint}") from None


def _check_weights(model: nn.Module) -> None:
    packed = {id(x) for layer, _ in formats.layers_of(model) for x in layer.parameters()}
    packed |= {id(x) for module in filter(packed_experts.is_fp8, model.modules()) for x in module.parameters()}
    for name, weight in model.named_parameters():
        is_plain = type(weight) in PLAIN_TENSORS and weight.dtype in REAL_TYPES - {torch.float64}
        if weight.is_meta or not (is_plain or id(weight) in packed):
            raise ValueError(
                "model: expected plain fp16, bf16 or fp32 weights or quantised ones of a known format, not "
                f"offloaded or sharded, got {name}, a {type(weight).__name__} of {weight.dtype} on {weight.device}"
            )


def _device_types(model: nn.Module) -> set[str]:
    return {weight.device.type for weight in model.parameters()}


def _twin(model: nn.Module) -> nn.Module:
    """A copy in eval mode that shares the weights' memory."""
    shared: dict[int, Any] = {
        id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()
    }
    for layer, known in formats.layers_of(model):
        shared |= known.shared_parts(layer)
    shared |= {id(x): x for x in packed_experts.loose_tensors(model)}
    twin = copy.deepcopy(model, shared).eval()
    compressed.part_from_original(twin)
    return twin


def _stock_twin(model: nn.Module) -> nn.Module:
    return formats.self_contained(unpatch_model(_twin(model)))


def _backbones(module: nn.Module, name: str = "") -> Iterator[str]:
    """The outermost transformers models inside `module` that have no head."""
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if modeling.is_model(child) and child.base_model is child:
            yield path
        else:
            yield from _backbones(child, path)


def _run_stock(model: nn.Module, inputs: Mapping[str, Any]) -> tuple[_Output, list[str]]:
    """Stock's output, and the backbones whose outputs are part of it."""
    stock = _stock_twin(model)
    output = _run(stock, inputs)
    # A classifier gives a few values a row, so the hidden states that its head reads are judged with them.
    if output.values.numel() < FEWEST_VALUES and (backbones := list(_backbones(stock))):
        return _run(stock, inputs, backbones), backbones
    return output, []


def _run(model: nn.Module, inputs: Mapping[str, Any], backbones: Sequence[str] = ()) -> _Output:
    """The logits, or else the first output, at the real tokens. With `backbones`, their first outputs too."""
    inner: list[Any] = []
    with contextlib.ExitStack() as stack, torch.no_grad():
        # Each run gets the same draws, for a model that masks at random even in eval mode.
        stack.enter_context(torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}))
        for backbone in map(model.get_submodule, backbones):
            stack.enter_context(backbone.register_forward_hook(lambda module, args, output: inner.append(output)))
        output = model(**copy.deepcopy(dict(inputs)))  # a cache among them grows
    if inner:
        return _Output(torch.cat([_judged_values(x, inputs).flatten() for x in (output, *inner)]), are_logits=False)
    return _Output(_judged_values(output, inputs), getattr(output, "logits", None) is not None)


def _judged_values(output: Any, inputs: Mapping[str, Any]) -> Tensor:
    leaves = tree_leaves([getattr(output, "logits", None), output])
    found = [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()]
    if not found:
        raise ValueError(f"model: expected a floating-point tensor in its output, got {type(output).__name__}")
    is_decoded = "encoder_last_hidden_state" in output if isinstance(output, Mapping) else False
    mask, values = inputs.get("decoder_attention_mask" if is_decoded else "attention_mask"), found[0].cpu()
    if not (isinstance(mask, Tensor) and mask.dim() == 2 and values.dim() > 2 and len(mask) == len(values)):
        return values
    # A longer mask of tokens also covers a cache. One of sound counts samples, which are not the output's frames.
    is_of_tokens, spare = is_decoded or not _TOKEN_INPUTS.isdisjoint(inputs), mask.shape[1] - values.shape[1]
    if spare == 0 or (spare > 0 and is_of_tokens):
        return values[mask[:, spare:].bool().cpu()]  # what a pad token gets is undefined
    return values


@contextlib.contextmanager
def _widened(
    model: nn.Module, inputs: Mapping[str, Any], dtype: torch.dtype, device: torch.device | str | None
) -> Iterator[tuple[nn.Module, dict[str, Any]]]:
    """A stock twin and its inputs in a higher precision, to be run inside."""

    def widen(x: Tensor) -> Tensor:
        return x.to(device or x.device, dtype if x.is_floating_point() else x.dtype)

    wide: Any = _stock_twin(model)
    with contextlib.ExitStack() as stack:
        for device_type in {*_device_types(wide), torch.device(device or "cpu").type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        for name, layer in list(wide.named_modules()):
            if format_name := formats.name_of(layer):
                wide.set_submodule(name, formats.plain_layer(layer, formats.FORMATS[format_name], dtype, device))
        wide._apply(widen)
        if dtype is torch.float64 and (outermost := next(filter(modeling.is_model, wide.modules()), None)) is not None:
            outermost.set_experts_implementation("eager")  # the grouped product has no fp64
        try:
            yield wide, tree_map_only(Tensor, widen, dict(inputs))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(f"model: expected stock to run in {dtype} too, for the reference, got: {error}") from error


def _names_from_inside(module: nn.Module, name: str = "") -> Iterator[str]:
    """Of all modules, children first, as a parent's fusion needs their patches."""
    for child_name, child in module.named_children():
        yield from _names_from_inside(child, f"{name}.{child_name}" if name else child_name)
    yield name
