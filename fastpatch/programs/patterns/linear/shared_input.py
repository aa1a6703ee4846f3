"""Linear layers that read the same tensor, as those for queries, keys and values do, become one product."""

from fastpatch.ops.linear.linear import MOST_WEIGHTS
from fastpatch.programs.patterns.linear.products import Product, Products


def apply(products: Products) -> None:
    latest: dict[str, Product] = {}  # by the name of its input
    for product in products.bare():
        first = latest.get(product.x.name)
        has_room = first is not None and len(first.weights) < MOST_WEIGHTS
        if first and has_room and products.editor.changes_nothing_between(first.replaced[0], product.replaced[0]):
            products.merge(first, product)
        else:
            latest[product.x.name] = product
