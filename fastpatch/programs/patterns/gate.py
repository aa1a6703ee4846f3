"""activation(linear(x)) * linear(x), as in a gated MLP, becomes one product that stores neither projection."""

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.programs.patterns.products import Products


def apply(products: Products) -> None:
    by_result = {product.results[0]: product for product in products.bare()}
    for line in products.lines:
        if not line.call or line.call.function is not gated_activation:
            continue
        gate, up = map(by_result.get, line.call.args[:2])
        if gate and up and gate.x == up.x and products.only_reader(gate) and products.only_reader(up):
            products.merge(gate, up)
            gate.activation = line.call.args[2]
            gate.take_in(line)
