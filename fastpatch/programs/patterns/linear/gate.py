"""activation(linear(x)) * linear(x), as in a gated MLP, becomes one product that stores neither projection."""

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.programs.patterns.linear.products import Products


def apply(products: Products) -> None:
    by_result = {product.results[0]: product for product in products.bare()}
    for line, call in products.editor.calls_of(gated_activation):
        gate, up = map(by_result.get, call.args[:2])
        if gate and up and gate.x == up.x and all(products.only_reader(x, "mlp") for x in (gate, up)):
            products.merge(gate, up)
            gate.activation = call.args[2]
            gate.take_in(line)
