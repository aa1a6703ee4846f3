"""activation(linear(x)) becomes one product."""

from fastpatch.programs.patterns.linear.products import Products
from fastpatch.programs.patterns.spellings import activation_of


def apply(products: Products) -> None:
    for product in products.bare():
        if (reader := products.only_reader(product, "mlp")) and (activation := activation_of(reader[1])) is not None:
            product.activation = activation
            product.take_in(reader[0])
