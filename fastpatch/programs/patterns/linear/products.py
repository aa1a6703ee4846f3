"""What the patterns work on: a trace whose linear layers have become products, which then take in their neighbours."""

from dataclasses import dataclass, field

import torch.nn.functional as F

from fastpatch.ops.linear.linear import MOST_WEIGHTS, NO_ACTIVATION, linear, weight_limit
from fastpatch.programs.patterns.editor import Editor
from fastpatch.programs.patterns.spellings import linear_operands
from fastpatch.programs.symbolic.lines import Call, Line, Value


@dataclass(eq=False)
class Product:
    """One call of the linear op. It stands where the first of the lines that it has `replaced` stood."""

    x: Value
    weights: list[Value]
    biases: list[Value | None]
    results: list[Value]
    replaced: list[Line]
    residual: Value | None = None
    activation: int = NO_ACTIVATION
    unstored: list[Value] = field(default_factory=list)  # values that it keeps to itself, laid out as its result is

    @property
    def is_bare(self) -> bool:
        """Whether it is still a single linear layer."""
        return len(self.replaced) == 1

    def take_in(self, line: Line) -> None:
        """Has it give the result of this line, which reads its results so far."""
        assert line.call
        self.unstored += self.results
        self.results = [line.call.result]
        self.replaced.append(line)

    def join(self, other: "Product") -> None:
        self.weights += other.weights
        self.biases += other.biases
        self.results += other.results
        self.replaced += other.replaced

    def arguments(self) -> tuple[object, ...]:
        spare = [None] * (MOST_WEIGHTS - len(self.weights))
        return self.x, *self.weights, *spare, *self.biases, *spare, self.residual, self.activation


def _product_of(line: Line) -> Product | None:
    """On a GPU, only for weights that the kernel takes. The op's reference stands for the kernel on the CPU."""
    if not (line.call and line.call.function is F.linear and line.allows("mlp")):
        return None
    operands, result = linear_operands(line.call), line.call.result
    if not operands or any(t and t.dtype is not result.dtype for t in operands):
        return None
    x, weight, bias = operands
    if x.device.type == "cuda" and weight_limit(x.device, x.dtype, weight.shape):
        return None
    return Product(x, [weight], [bias], [result], [line])


class Products:
    """The products of one trace. Its lines stay as they are until `finish`."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.found = [product for line in editor.lines if (product := _product_of(line))]

    def bare(self) -> list[Product]:
        return [product for product in self.found if product.is_bare]

    def only_reader(self, product: Product, kind: str) -> tuple[Line, Call] | None:
        """The one line that reads the numbers in a bare product's result, if the product could take it in."""
        line = self.editor.only_reader(product.results[0])
        if not (line and line.call and line.allows(kind)):
            return None
        return (line, line.call) if self.editor.changes_nothing_between(product.replaced[0], line) else None

    def merge(self, first: Product, later: Product) -> None:
        first.join(later)
        self.found.remove(later)

    def finish(self) -> None:
        for product in self.found:
            first, *others = sorted(product.replaced, key=self.editor.lines.index)
            renamed = dict.fromkeys(product.unstored, product.results[0])
            self.editor.fuse(
                first, others, linear, product.arguments(), product.results, renamed=renamed, addend=product.residual
            )
