"""Finds the large parts of a model for which there is no patch, for the report. Here names are guide enough."""

from collections.abc import Iterator

from torch import nn

from fastpatch.compat import portable
from fastpatch.ops.core.dispatch import PLAIN_TENSORS
from fastpatch.patching.report import Entry
from fastpatch.patching.swap import ENTRY


def left_stock(module: nn.Module, name: str = "") -> Iterator[Entry]:
    if name.rpartition(".")[2] == "experts":
        yield Entry(name, "experts", "there is no kernel for experts")
        return
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is not None and weight.dim() == 2 and _is_quantised(weight):
        yield Entry(name, "quantised", f"its {type(weight).__name__} keeps its own library's kernel")
    elif _is_stock_attention(module):
        implementation = portable.implementation_of(module) or "its own code"
        yield Entry(name, "attention", f"it runs on {implementation}; only a replayed decode step may use our kernel")
    for label, child in module.named_children():
        yield from left_stock(child, f"{name}.{label}".lstrip("."))


def _is_stock_attention(module: nn.Module) -> bool:
    """Of attentions inside each other, as in BERT, the innermost counts."""
    is_patched = vars(module).get(ENTRY, [None])[0] == "attention"  # or skipped, with a reason of its own
    return _is_attention(module) and not is_patched and sum(map(_is_attention, module.modules())) == 1


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention")


def _is_quantised(weight: nn.Parameter) -> bool:
    is_sharded = hasattr(weight, "device_mesh")
    return weight.element_size() == 1 or (type(weight) not in PLAIN_TENSORS and not is_sharded)
