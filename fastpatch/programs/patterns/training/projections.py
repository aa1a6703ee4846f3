"""Linear layers that read the same tensor become one call of `projections`, with their casts and their LoRA adapters.

In evaluation it takes only layers with adapters, and leaves the rest to the patterns of the linear op.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.linear.linear import MOST_WEIGHTS
from fastpatch.ops.linear.packed_linear import packed_product
from fastpatch.ops.linear.projections import Settings, projections
from fastpatch.ops.linear.weights import Packed
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import linear_operands
from fastpatch.programs.patterns.training.lora import Adapter, adapter_of, is_cast
from fastpatch.programs.symbolic.lines import Call, Line, Value


class _Layer(NamedTuple):
    line: Line
    x: Value
    weight: Value | str  # or the text that gives a packed one
    bias: Value | None
    dtype: torch.dtype  # of its product
    result: Value
    adapter: Adapter | None = None
    casts: tuple[Line, ...] = ()  # of a packed layer's result

    @property
    def lines(self) -> list[Line]:
        return [self.line, *self.casts, *(self.adapter.lines if self.adapter else ())]

    @property
    def settings(self) -> Settings:
        """Layers can share a call if these are equal."""
        return Settings(self.dtype, self.result.dtype, self.adapter and self.adapter.lora._replace(sites=()))


def _packed_layer(editor: Editor, line: Line, call: Call) -> _Layer:
    """It takes in the cast of a wider input, and of the result back to that dtype, as an adapter lies outside both."""
    x, bias, *stored = call.args
    weight = f"{editor.source.constant(Packed.from_arguments, 'packed')}(*{editor.text_of(stored)})"
    layer = _Layer(line, x, weight, bias, x.dtype, call.result)
    if not (cast := editor.maker_of(x, torch.Tensor.to)) or not is_cast(cast[1], x.dtype):
        return layer
    if editor.only_reader(x) is not line or not editor.changes_nothing_between(cast[0], line):
        return layer
    layer = layer._replace(x=cast[1].args[0])
    back = editor.only_reader(call.result)
    if back and back.call and is_cast(back.call, x.dtype) and back.call.result.dtype is layer.x.dtype:
        return layer._replace(result=back.call.result, casts=(back,))
    return layer


def _base_layer(editor: Editor, line: Line) -> _Layer | None:
    if not (call := line.call):
        return None
    if call.function is packed_product and torch.is_grad_enabled():
        return _packed_layer(editor, line, call)
    if call.function is F.linear and (operands := linear_operands(call)):
        return _Layer(line, *operands, call.result.dtype, call.result)
    return None


def _layer_of(editor: Editor, line: Line) -> _Layer | None:
    layer = _base_layer(editor, line)
    if not (layer and line.allows("mlp") and layer.x.shape and {layer.dtype, layer.x.dtype} <= FLOAT_TYPES):
        return None
    adapter = adapter_of(editor, layer.x, layer.result, layer.dtype)
    if adapter and all(editor.can_fuse("mlp", line, other) for other in adapter.lines):
        return layer._replace(result=adapter.result, adapter=adapter)
    return layer if editor.trains else None


def _fuse(editor: Editor, layers: list[_Layer]) -> None:
    first, settings = layers[0], layers[0].settings
    adapters = [layer.adapter for layer in layers if layer.adapter]
    if settings.lora:
        settings = settings._replace(lora=settings.lora._replace(sites=tuple(x.lora.sites[0] for x in adapters)))
    operands = (
        [x.weight for x in layers],
        [x.bias for x in layers],
        [x.down for x in adapters],
        [x.up for x in adapters],
    )
    editor.fuse(
        first.line,
        [line for layer in layers for line in layer.lines if line is not first.line],
        projections,
        (first.x, *operands, adapters[0].seed if adapters else None, settings),
        [layer.result for layer in layers],
        renamed={old: new for adapter in adapters for old, new in adapter.renamed.items()},
        precision=first.dtype,
    )


def apply(editor: Editor) -> None:
    found = [layer for line in editor.lines if (layer := _layer_of(editor, line))]
    of_adapters = {line for layer in found for line in layer.lines[1:]}
    groups: list[list[_Layer]] = []
    for layer in (layer for layer in found if layer.line not in of_adapters):
        for group in groups:
            first = group[0]
            is_alike = (first.x, first.settings, type(first.weight)) == (layer.x, layer.settings, type(layer.weight))
            if is_alike and len(group) < MOST_WEIGHTS and editor.changes_nothing_between(first.line, layer.lines[-1]):
                group.append(layer)
                break
        else:
            groups.append([layer])
    for group in groups:
        _fuse(editor, group)
