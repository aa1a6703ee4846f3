"""The quantised experts that from_pretrained leaves packed. Stock runs both kinds on kernels from the hub.

`FP8Experts` hold FP8 or FP4 parameters with a grid of scales. gpt-oss's MXFP4 experts hold objects of the hub's Triton
package, in an order of bytes that depends on the GPU, and their block routes with that package too. Without the
package they are dequantised as they load, as compressed-tensors' experts always are.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastpatch.compat import accelerate
from fastpatch.compat.kernels import MXFP4_HOME, holds_mxfp4_experts
from fastpatch.compat.replaced import is_replaced
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.ops.experts.block import ExpertWeights
from fastpatch.ops.experts.weights import SWIZZLED, matrices_of, packed_problem
from fastpatch.ops.linear.experts import Gate
from fastpatch.ops.linear.weights import E2M1, FLOAT8, Packed

_FP8_HOME = "transformers.integrations.finegrained_fp8"
_FP8_FUNCTIONS = "auto", "batched_mm", "grouped_mm"
_FP8_GATE_SETTINGS = "limit", "swiglu_alpha", "gate_softcap"
_FP8_ELEMENTS = {torch.float8_e4m3fn: FLOAT8, torch.int8: E2M1}
_MXFP4_WEIGHTS, _MXFP4_BLOCK = ("gate_up_proj", "down_proj"), (1, 32)
_known_layouts: set[Any] = set()

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # of tokens, the experts that they chose, and their weights


class UnknownExperts(Exception):
    """Its text is the reason that the report gives."""


def is_fp8(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(_FP8_HOME), "FP8Experts", ()))


def is_packed(module: nn.Module) -> bool:
    """Whether it is FP8 experts, or a block around MXFP4 ones."""
    return is_fp8(module) or holds_mxfp4_experts(module)


def _checked(weight: Packed) -> Packed:
    if problem := packed_problem(weight, torch.bfloat16):
        raise UnknownExperts(f"the kernels do not read {problem}")
    return weight


def _fp8_weight(module: Any, name: str) -> Packed:
    """As in transformers' dequantisation, the grid of the scales gives the size of a block."""
    data, scales = module._parameters.get(name), module._parameters.get(f"{name}_scale_inv")
    if any(type(x) not in PLAIN_TENSORS or x.dim() != 3 for x in (data, scales)) or data.dtype not in _FP8_ELEMENTS:
        raise UnknownExperts(f"its {name} is not a whole FP8 or FP4 parameter with scales")
    if not data.is_contiguous():
        raise UnknownExperts(f"its {name} is not contiguous")
    weight = Packed(data.view(torch.uint8), _FP8_ELEMENTS[data.dtype], scales.detach(), (1, 1))
    block = weight.shape[1] // scales.shape[1], weight.shape[2] // scales.shape[2]
    is_even = (block[0] * scales.shape[1], block[1] * scales.shape[2]) == weight.shape[1:]
    if not is_even or (weight.element == FLOAT8 and tuple(module.block_size or block) != block):
        raise UnknownExperts(f"the blocks of its {name} do not divide it evenly")
    return _checked(replace(weight, block=block))


def _mxfp4_storages(experts: Any, name: str) -> tuple[Any, Any]:
    """Of the values and of the scales. Each has `data` with the inputs before the outputs, and a `layout`."""
    scales = getattr(vars(experts).get(f"{name}_precision_config"), "weight_scale", None)
    storages = getattr(vars(experts).get(name), "storage", None), getattr(scales, "storage", None)
    for data in (getattr(storage, "data", None) for storage in storages):
        if type(data) not in PLAIN_TENSORS or (data.dim(), data.dtype) != (3, torch.uint8):  # type: ignore[union-attr]
            raise UnknownExperts(f"its {name} is not held as the hub's MXFP4 kernels leave it")
    return storages


def _mxfp4_weight(values: Tensor, scales: Tensor) -> Packed:
    """These have the outputs before the inputs."""
    count, outputs, groups = scales.shape
    shape = count, outputs, 16 * groups
    element = {shape: E2M1, (count, outputs // 4, 64 * groups): SWIZZLED}.get(tuple(values.shape))  # type: ignore[arg-type]
    if element is None or not values.is_contiguous():
        raise UnknownExperts("its MXFP4 values are padded, or in a layout that we do not know")
    return _checked(Packed(values.view(shape), element, scales, _MXFP4_BLOCK))


def operands_of(module: Any) -> ExpertWeights:
    """Of a module that `is_packed`. It raises UnknownExperts."""
    if is_fp8(module):
        up = _fp8_weight(module, "gate_up_proj" if module.has_gate else "up_proj")
        return ExpertWeights(up, None, _fp8_weight(module, "down_proj"), None, False)
    experts = module.experts
    up, down = (_mxfp4_weight(*(x.data.mT for x in _mxfp4_storages(experts, name))) for name in _MXFP4_WEIGHTS)
    return ExpertWeights(up, experts.gate_up_proj_bias, down, experts.down_proj_bias, False)


def _reads_alike(layouts: list[Any], is_swizzled: bool, outputs: int, inputs: int) -> bool:
    """Has the hub's package and transformers decode some random bytes. The first cuts them to the weight's sizes."""
    values = torch.randint(256, (1, 8, 256) if is_swizzled else (1, 32, 64), dtype=torch.uint8)
    scales = torch.randint(120, 130, (1, 32, 4), dtype=torch.uint8)
    ours = matrices_of(_mxfp4_weight(values, scales), 0, False)[:outputs, :inputs]
    try:
        blocks, powers = (layout.unswizzle_data(x.mT).mT for layout, x in zip(layouts, (values, scales), strict=True))
        parts = blocks.unflatten(2, (-1, 16))[:, :outputs, : inputs // 32], powers[:, :outputs, : inputs // 32]
        return torch.equal(ours, sys.modules[MXFP4_HOME].convert_moe_packed_tensors(*parts, dtype=torch.float32)[0].T)
    except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
        return False


def require_known_layouts(block: Any) -> None:
    operands = operands_of(block)
    for name, weight in zip(_MXFP4_WEIGHTS, (operands.up, operands.down), strict=True):
        layouts = [storage.layout for storage in _mxfp4_storages(block.experts, name)]
        if (key := (weight.element, *((type(x), repr(vars(x))) for x in layouts))) not in _known_layouts:
            if not _reads_alike(layouts, weight.element == SWIZZLED, *weight.shape[1:]):
                raise UnknownExperts(f"its {name} is in a layout that we do not know")
            _known_layouts.add(key)


def layout_settings(block: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each path from an MXFP4 block to something that says how its bytes are read, with what is there now."""
    for name in _MXFP4_WEIGHTS:
        paths = ("experts", name, "storage"), ("experts", f"{name}_precision_config", "weight_scale", "storage")
        for path, storage in zip(paths, _mxfp4_storages(block.experts, name), strict=True):
            yield (*path, "data", "dtype"), torch.uint8  # A graph's guards then watch the tensor on the way.
            for key, value in ({"name": getattr(storage.layout, "name", None)} | vars(storage.layout)).items():
                if isinstance(value, int | str | None) and hasattr(storage.layout, key):
                    yield (*path, "layout", key), value


def loose_tensors(model: nn.Module) -> Iterator[Tensor]:
    """The parts of experts' weights that are no parameters."""
    for block in filter(holds_mxfp4_experts, model.modules()):
        try:
            yield from (x.data for name in _MXFP4_WEIGHTS for x in _mxfp4_storages(block.experts, name))
        except UnknownExperts:
            continue


def runs_other_code(module: Any) -> bool:
    """Whether the user has chosen other kernels than transformers' usual ones, or replaced a part of their code."""
    if is_fp8(module):
        name, functions = module.config._experts_implementation, sys.modules[_FP8_HOME].ALL_FP8_EXPERTS_FUNCTIONS
        own = sys.modules[_FP8_HOME].FP8Experts
        if name not in (*_FP8_FUNCTIONS, "eager", None):
            return True
        return any(map(is_replaced, (own.forward, own.linear, functions.get(name))))
    return any(is_replaced(getattr(module.experts, name, None)) for name in ("forward", "forward_routed"))


def is_parallel(module: Any) -> bool:
    """Whether it holds only some of its layer's experts."""
    parts = module, *module.children()
    return any(vars(x).get("_is_hooked") or vars(x).get("_is_expert_parallel") for x in parts)


def has_default_gate(module: Any) -> bool:
    """Whether the step between the products of FP8 experts is `act_fn` of the first half, times the second."""
    is_plain = all(getattr(module, name, None) is None for name in _FP8_GATE_SETTINGS)
    return module.has_gate and is_plain and not is_replaced(module._apply_gate)


def gate_of(module: Any) -> Any:
    """A function of the first product, or a Gate."""
    if is_fp8(module):
        return module._apply_gate if module.has_gate else module.act_fn
    limit = torch.inf if module.experts.limit is None else float(module.experts.limit)
    return Gate(True, sharpness=float(module.experts.alpha), limit=limit, low=-limit, high=limit, offset=1.0)


def run_mxfp4_block(block: Any, experts: Experts, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Routes as the hub's package does: it takes the largest logits, and then their softmax."""
    router = block.router
    x = hidden_states.reshape(-1, router.hidden_dim)
    logits = F.linear(x, router.weight, router.bias)
    chosen, index = logits.topk(router.top_k)
    return experts(x, index, chosen.softmax(1)).reshape(len(hidden_states), -1, router.hidden_dim), logits


def _dequantized_experts(module: Any, operands: ExpertWeights, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    def linear(rows: Tensor, weight: Packed, bias: Tensor | None, expert: int) -> Tensor:
        return F.linear(rows, matrices_of(weight, expert, False).to(x), None if bias is None else bias[expert].to(x))

    gate, out = gate_of(module), x.new_zeros(*index.shape, x.shape[1])
    for expert in index.unique().tolist():
        chosen = (index == expert).nonzero(as_tuple=True)
        product = linear(x[chosen[0]], *operands[:2], expert)
        out[chosen] = linear(
            gate.reference(product) if isinstance(gate, Gate) else gate(product), *operands[2:4], expert
        )
    return (out * weights[..., None]).sum(1).to(x.dtype)


def run_dequantized(twin: nn.Module) -> None:
    """Has the packed experts of an unpatched copy of a model dequantise for each call, to their input's dtype."""
    for module in filter(is_packed, twin.modules()):
        try:
            run: Any = functools.partial(_dequantized_experts, module, operands_of(module))
        except UnknownExperts:
            continue
        forward = run if is_fp8(module) else functools.partial(run_mxfp4_block, module, run)
        vars(module)[accelerate.forward_slot(module)] = forward
