"""linear(x) + residual becomes one product, if the residual is there before it and is laid out as the sum will be."""

import torch
from torch import Tensor

from fastpatch.programs.patterns.products import Products
from fastpatch.programs.symbolic.lines import Value

_ADDS = (Tensor.add, Tensor.__add__, torch.add)


def apply(products: Products) -> None:
    for product in products.bare():
        if not (reader := products.only_reader(product)):
            continue
        (line, call), result = reader, product.results[0]
        others = [x for x in call.args if x != result]
        if call.function not in _ADDS or call.kwargs or len(others) != 1 or not isinstance(other := others[0], Value):
            continue
        is_alike = (other.dtype, other.device, call.result.dtype) == (result.dtype, result.device, result.dtype)
        if not (is_alike and products.is_known_before(other, product.replaced[0])):
            continue
        # The guard stands either way, so that no two programs which round differently serve the same call.
        shape = f"(*{product.x.name}.shape[:-1], {result.shape[-1]})"
        condition = f"{other.name}.is_contiguous() and {other.name}.shape == {shape}"
        fits = other.is_contiguous and other.shape == result.shape
        products.guards[product.replaced[0]] = condition if fits else f"not ({condition})"
        if fits:
            product.residual = other
            product.take_in(line)
