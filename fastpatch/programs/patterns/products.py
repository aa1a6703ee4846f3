"""What the patterns work on: a trace whose linear layers have become products, which then take in their neighbours."""

from dataclasses import dataclass, field

import torch.nn.functional as F

from fastpatch.ops.linear.linear import MOST_WEIGHTS, NO_ACTIVATION, weight_limit
from fastpatch.programs.symbolic.lines import VARIABLE, Call, Kind, Line, Value, needed
from fastpatch.programs.symbolic.source import Source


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

    def arguments(self) -> str:
        spare = [None] * (MOST_WEIGHTS - len(self.weights))
        tensors = self.x, *self.weights, *spare, *self.biases, *spare, self.residual
        return ", ".join([*(x.name if x else "None" for x in tensors), str(self.activation)])


def _product_of(line: Line) -> Product | None:
    """On a GPU, only for weights that the kernel takes. The op's reference stands for the kernel on the CPU."""
    if not line.call or line.call.function is not F.linear or line.call.kwargs:
        return None
    (x, weight, *rest), result = line.call.args, line.call.result
    bias = rest[0] if rest else None
    held = [weight] if bias is None else [weight, bias]
    if not all(t.is_weight and t.is_contiguous for t in held) or any(t.dtype is not result.dtype for t in (x, *held)):
        return None
    if len(weight.shape) != 2 or (bias and bias.shape != weight.shape[:1]):
        return None
    if x.device.type == "cuda" and weight_limit(x.device, x.dtype, weight.shape):
        return None
    return Product(x, [weight], [bias], [result], [line])


class Products:
    """The products of one trace, and what a pattern may ask about the lines around them."""

    def __init__(self, source: Source) -> None:
        self.lines = needed(source.lines, source.result, checks=True)
        self.found = [product for line in self.lines if (product := _product_of(line))]
        self.guards: dict[Line, str] = {}  # conditions that the patterns add, each before a line
        self._returned = VARIABLE.findall(source.result)
        self._places = {line: place for place, line in enumerate(self.lines)}

    def bare(self) -> list[Product]:
        return [product for product in self.found if product.is_bare]

    def place_of(self, line: Line) -> int:
        return self._places[line]

    def is_known_before(self, value: Value, line: Line) -> bool:
        return not any(value.name in later.assigned for later in self.lines[self.place_of(line) :])

    def changes_nothing_between(self, first: Line, last: Line) -> bool:
        """Whether `last` may move up to `first`."""
        return not any(line.kind is Kind.CHANGES for line in self.lines[self.place_of(first) : self.place_of(last)])

    def only_reader(self, product: Product) -> tuple[Line, Call] | None:
        """The one line that reads the numbers in a bare product's result, if the product could take it in."""
        name = product.results[0].name
        readers = [line for line in self.lines if not line.kind.reads_only_layouts for x in line.read if x == name]
        if len(readers) != 1 or name in self._returned or not (call := readers[0].call):
            return None
        return (readers[0], call) if self.changes_nothing_between(product.replaced[0], readers[0]) else None

    def merge(self, first: Product, later: Product) -> None:
        first.join(later)
        self.found.remove(later)
