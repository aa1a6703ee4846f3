"""Each linear layer becomes a product on our linear op, which then takes in its neighbours. That op has no gradient."""

from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.linear import activation, gate, halved_gate, residual, shared_input
from fastpatch.programs.patterns.linear.products import Products

PATTERNS = gate, halved_gate, activation, residual, shared_input


def apply(editor: Editor) -> None:
    products = Products(editor)
    for pattern in PATTERNS:
        pattern.apply(products)
    products.finish()
