"""activation(linear(x)) becomes one product."""

import torch
import torch.nn.functional as F

from fastpatch.ops.activation.activations import GELU, GELU_TANH, RELU, SILU
from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.programs.patterns.products import Products
from fastpatch.programs.symbolic.lines import Call

# torch's functions, each with the keyword arguments that its module or transformers gives it.
_SPELLINGS: tuple[tuple[object, dict[str, object], int], ...] = (
    (F.gelu, {}, GELU),
    (F.gelu, {"approximate": "none"}, GELU),
    (F.gelu, {"approximate": "tanh"}, GELU_TANH),
    (F.silu, {"inplace": False}, SILU),
    (F.relu, {"inplace": False}, RELU),
    (torch.relu, {}, RELU),
)


def _activation_of(call: Call) -> int | None:
    if call.function is gated_activation:
        return call.args[2] if call.args[1] is None else None
    found = (code for function, kwargs, code in _SPELLINGS if call.function is function and call.kwargs == kwargs)
    return next(found, None) if len(call.args) == 1 else None


def apply(products: Products) -> None:
    for product in products.bare():
        if (reader := products.only_reader(product)) and (activation := _activation_of(reader[1])) is not None:
            product.activation = activation
            product.take_in(reader[0])
