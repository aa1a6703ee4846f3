"""Finds the large parts of a model for which there is no patch, for the report. Here names are guide enough."""

from collections.abc import Iterator

from torch import nn

from fastpatch.compat import experts, packed_experts, portable
from fastpatch.compat.formats import compressed
from fastpatch.ops.core.dispatch import HALF_TYPES, PLAIN_TENSORS
from fastpatch.ops.linear.experts import takes_shape
from fastpatch.patching.report import Entry
from fastpatch.patching.rules.layer import PatchedLayer
from fastpatch.patching.swap import ENTRY

_IN_STEPS = "only a replayed decode step may use our kernel"


def left_stock(module: nn.Module, name: str = "", *, is_in_a_block: bool = False) -> Iterator[Entry]:
    """A block is a layer of another library, whose program gives its attention our kernel."""
    is_in_a_block |= isinstance(module, PatchedLayer) and not type(module).__module__.startswith("transformers.")
    if packed_experts.is_packed(module):  # The report lists them as patched, or as skipped.
        return
    if name.rpartition(".")[2] == "experts":
        if reason := _why_stock_experts(module):
            yield Entry(name, "experts", reason)
        return
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if compressed.was_unpacked(module):
        yield Entry(
            name, "quantised", "compressed-tensors has unpacked it; it stays packed only if it is patched first"
        )
    elif weight is not None and weight.dim() == 2 and _is_quantised(weight) and ENTRY not in vars(module):
        yield Entry(name, "quantised", f"its {type(weight).__name__} runs on its library's kernel; {_IN_STEPS}")
    elif _is_stock_attention(module) and not is_in_a_block:
        implementation = portable.implementation_of(module) or "its own code"
        yield Entry(name, "attention", f"it runs on {implementation}; {_IN_STEPS}")
    for label, child in module.named_children():
        yield from left_stock(child, f"{name}.{label}".lstrip("."), is_in_a_block=is_in_a_block)


def _why_stock_experts(module: nn.Module) -> str | None:
    """None if a replayed decode step runs them on our kernel."""
    if not experts.is_replaceable(module):
        return f"they run on {experts.implementation_of(module) or 'their own code'}, which has no kernel of ours"
    weights = experts.weights_of(module)
    if not weights or any(x.dtype not in HALF_TYPES for x in weights):
        return "the kernel takes only plain float16 and bfloat16 weights"
    return (
        None if all(takes_shape(x.shape) for x in weights) else "the kernel takes only widths that are multiples of 8"
    )


def _is_stock_attention(module: nn.Module) -> bool:
    """Of attentions inside each other, as in BERT, the innermost counts."""
    is_patched = vars(module).get(ENTRY, [None])[0] == "attention"  # or skipped, with a reason of its own
    return _is_attention(module) and not is_patched and sum(map(_is_attention, module.modules())) == 1


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def _is_quantised(weight: nn.Parameter) -> bool:
    is_sharded = hasattr(weight, "device_mesh")
    return weight.element_size() == 1 or (type(weight) not in PLAIN_TENSORS and not is_sharded)
