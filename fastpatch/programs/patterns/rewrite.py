"""Applies the patterns in their order, and gives the lines of the program and those that test it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from fastpatch.ops.linear.linear import linear
from fastpatch.programs.patterns import activation, gate, residual, shared_input
from fastpatch.programs.patterns.products import Product, Products
from fastpatch.programs.symbolic.lines import VARIABLE, Kind, Line
from fastpatch.programs.symbolic.source import Source

PATTERNS = gate.apply, activation.apply, residual.apply, shared_input.apply

# Takes a product's results, those of the operators that it replaces, and its residual. It raises if they differ.
Comparison = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | None], None]


class Rewritten(NamedTuple):
    lines: list[Line]
    audit: list[Line]  # the trace as it was, with each product run beside the operators that it replaces


def _names(product: Product) -> str:
    return "(" + "".join(f"{x.name}, " for x in product.results).rstrip() + ")"


def _launch_lines(source: Source, product: Product) -> list[Line]:
    op, kernel, arguments = source.constant(linear, "fused_linear"), source.variable("k"), product.arguments()
    choice = Line(Kind.DERIVES, kernel, f"{op}.choose({arguments})")
    return [choice, Line(Kind.LAUNCHES, _names(product), f"{kernel}({arguments})")]


def _comparison_line(source: Source, product: Product, compare: Comparison) -> Line:
    ours = f"{source.constant(linear, 'fused_linear')}({product.arguments()})"
    arguments = f"{ours}, {_names(product)}, {product.residual.name if product.residual else None}"
    return Line(Kind.UPDATES, "", f"{source.constant(compare, 'compare')}({arguments})")


def rewritten(source: Source, compare: Comparison, *, fuses_residuals: bool = True) -> Rewritten | None:
    """None if the trace has no linear layer that the op takes."""
    products = Products(source)
    for pattern in PATTERNS:
        if fuses_residuals or pattern is not residual.apply:
            pattern(products)
    if not products.found:
        return None
    firsts = {min(product.replaced, key=products.place_of): product for product in products.found}
    lasts = {max(product.replaced, key=products.place_of): product for product in products.found}
    replaced = {line for product in products.found for line in product.replaced}
    # A line that reads only the layout of a value which is no longer stored reads that of the product's result.
    renamed = {x.name: product.results[0].name for product in products.found for x in product.unstored}
    lines, audit = [], []
    for line in products.lines:
        if condition := products.guards.get(line):
            lines.append(Line(Kind.GUARDS, "", condition))
        if line in firsts:
            lines += _launch_lines(source, firsts[line])
        elif line not in replaced:
            lines.append(replace(line, expression=VARIABLE.sub(lambda x: renamed.get(x[0], x[0]), line.expression)))
        audit += [line, _comparison_line(source, lasts[line], compare)] if line in lasts else [line]
    return Rewritten(lines, audit)
