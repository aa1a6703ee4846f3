"""linear(x) + residual becomes one product, if the residual is there before it and is laid out as the sum will be."""

from fastpatch.programs.patterns.linear.products import Products
from fastpatch.programs.patterns.spellings import ADDS, other_operand


def apply(products: Products) -> None:
    for product in products.bare():
        reader, result, first = products.only_reader(product, "residual"), product.results[0], product.replaced[0]
        if not (reader and (other := other_operand(reader[1], ADDS, result))):
            continue
        is_alike = (other.dtype, other.device, reader[1].result.dtype) == (result.dtype, result.device, result.dtype)
        if not (is_alike and products.editor.are_known_before(first, other)):
            continue
        shape = f"(*{product.x.name}.shape[:-1], {result.shape[-1]})"
        condition = f"{other.name}.is_contiguous() and {other.name}.shape == {shape}"
        if products.editor.require(first, condition, holds=other.is_contiguous and other.shape == result.shape):
            product.residual = other
            product.take_in(reader[0])
