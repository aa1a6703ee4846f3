"""A stretch of a step's operators as a value: nodes in the order of their calls, and who reads what.

A node's results are stand-ins: tensors with a layout and a storage of their own, but no memory. They can be viewed and
asked about like any tensor, and are never read. Each is made by one node and never changes. Only real tensors, which
are older than the trace, are changed in place.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from fastpatch.ops.core.dispatch import FLOAT_TYPES
from fastpatch.ops.core.operands import storage_of, unowned
from fastpatch.ops.pointwise import program
from fastpatch.programs.decode.plan import Run
from fastpatch.programs.decode.views import is_reshape_of, layout_of, share_memory
from fastpatch.programs.templates import tensors_within

aten = torch.ops.aten
PRODUCTS = (aten.mm.default, aten.addmm.default)
CASTS = (aten._to_copy.default, aten.clone.default)
MOST_ELEMENTS = 2**16  # of a pointwise program; past this, torch's vectorised kernels are faster
Launch = TypeVar("Launch")


@dataclass(eq=False)
class Node:
    """A call of an operator, torch's or ours, or of a function that launches our kernels."""

    function: Any
    args: tuple[Any, ...]
    returned: Sequence[Tensor] = ()  # the results that the call returns
    outputs: Sequence[Tensor] = ()  # those that are among its arguments, and that it writes
    kwargs: dict[str, Any] = field(default_factory=dict)
    changed: Sequence[Tensor] = ()  # real tensors that it changes in place
    is_pointwise: bool = False  # whether a pointwise program can hold it
    name: str = ""  # for a launch, the names of the nodes that it stands for

    def __post_init__(self) -> None:
        self.name = self.name or name_of(self.function)
        self.results = (*self.returned, *self.outputs)
        self.makes = set(map(storage_of, self.results))
        given = tensors_within((self.args, self.kwargs))
        self.operands = [x for x in given if storage_of(x) not in self.makes] if self.outputs else given
        self.reads = set(map(storage_of, self.operands))

    @classmethod
    def of(cls, launch: Any, name: str, *outputs: Tensor, changed: Sequence[Tensor] = ()) -> "Node":
        """For a launch of ours, which is a dataclass with a `run`."""
        return cls(type(launch).run, (launch,), outputs=outputs, changed=changed, name=name)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    @property
    def has_effect(self) -> bool:
        """Whether it runs even if nothing reads its results. One that has none is a check."""
        return bool(self.changed) or not self.results

    def conflicts_with(self, other: "Node") -> bool:
        """Whether one changes memory that the other reads or changes, so that they must keep their order."""
        if not (self.changed or other.changed):
            return False
        return share_memory(self.changed, other.operands) or share_memory(other.changed, self.operands)


def name_of(function: Any) -> str:
    """An operator's has no namespace and no overload."""
    schema = getattr(function, "_schema", None)
    return schema.name.rpartition("::")[2] if schema else getattr(function, "__name__", "")


def names_of(nodes: Iterable[Node]) -> str:
    return "+".join(node.name for node in nodes)


def factors_of(product: Node) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input, the [outputs, inputs] weight and the bias of one of the `PRODUCTS`."""
    *bias, x, transposed = product.args
    return x, transposed.t(), bias[0] if bias else None


def stand_in(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous one, for a value that a pattern adds."""
    return unowned(like.new_empty(like.shape if shape is None else shape, dtype=dtype))


def fits_a_program(result: Tensor) -> bool:
    """Whether a pointwise program is the way to make it."""
    return result.numel() <= MOST_ELEMENTS and program.runs_on(result.device)


def copy_node(source: Tensor, result: Tensor) -> Node:
    """`result` is contiguous."""
    options = {"memory_format": torch.contiguous_format}
    return Node(aten.clone.default, (source,), [result], kwargs=options, is_pointwise=fits_a_program(result))


def needed(nodes: Sequence[Node], storages: Collection[int], is_due: Callable[[Node], bool]) -> list[Node]:
    """The nodes that are due or make these storages, with all that must run before them."""
    wanted, found, changers = set(storages), list[Node](), list[Node]()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.makes) or is_due(node) or any(map(node.conflicts_with, changers)):
            found.append(node)
            wanted |= node.reads
            changers += [node] if node.changed else []
    return found[::-1]


class Trace:
    """`held` are the storages of the results that something outside the trace may yet read."""

    def __init__(self, nodes: Sequence[Node], held: Collection[int], run: Run) -> None:
        self.held, self.run = held, run
        self._changed = {storage_of(x) for node in nodes for x in node.changed}
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        """Leaves out those whose results nothing reads."""
        wanted, self.nodes = set(self.held), list[Node]()
        for node in reversed(nodes):
            if node.has_effect or not wanted.isdisjoint(node.makes):
                self.nodes.append(node)
                wanted |= node.reads
        self.nodes.reverse()
        self._makers = {storage: node for node in self.nodes for storage in node.makes}
        self.is_edited = False

    def calls_of(self, *functions: Any) -> Iterator[Node]:
        """It passes over those that have been replaced meanwhile."""
        found = [node for node in self.nodes if node.function in functions]
        return (node for node in found if node in self.nodes)

    def launches(self, kind: type[Launch]) -> Iterator[tuple[Node, Launch]]:
        return ((node, node.args[0]) for node in self.calls_of(kind.run))  # type: ignore[attr-defined]

    def before(self, node: Node) -> list[Node]:
        """The nearest comes first."""
        return self.nodes[: self.nodes.index(node)][::-1]

    def readers_of(self, x: Tensor) -> list[Node]:
        storage = storage_of(x)
        return [node for node in self.nodes if storage in node.reads]

    def is_read_only_by(self, x: Tensor, node: Node) -> bool:
        return storage_of(x) not in self.held and self.readers_of(x) == [node]

    def maker_of(self, x: Any) -> Node | None:
        """The node of whose result `x` is any view."""
        return self._makers.get(storage_of(x)) if isinstance(x, Tensor) else None

    def is_repeatable(self, node: Node, until: Node | None = None) -> bool:
        """Whether its operands stay as they are until another node, or to the end, so that those may read them."""
        if self._changed.isdisjoint(node.reads):
            return True
        later = self.nodes[self.nodes.index(node) + 1 : self.nodes.index(until) if until else None]
        return not any(share_memory(other.changed, node.operands) for other in later if other.changed)

    def made_by(self, x: Any, *functions: Any, until: Node | None = None) -> Node | None:
        """The call of one of these functions of which `x` is a whole result, in any shape, if it is repeatable."""
        node = self.maker_of(x)
        if not (node and node.function in functions and any(is_reshape_of(x, y) for y in node.results)):
            return None
        return node if self.is_repeatable(node, until) else None

    def arguments_of(self, x: Any, function: Any) -> tuple[Any, Any]:
        """The two from which `function` makes `x`, in this very shape. Otherwise, None for both."""
        node = self.made_by(x, function)
        return node.args if node and node.result.shape == x.shape and len(node.args) == 2 else (None, None)

    def argument_of(self, x: Any, function: Any) -> Any:
        """Likewise, for a call with one argument."""
        node = self.made_by(x, function)
        return node.args[0] if node and node.result.shape == x.shape and len(node.args) == 1 else None

    def partners_of(self, x: Tensor, function: Any) -> Iterator[tuple[Node, Tensor, Tensor]]:
        """Each call that adds or multiplies all of `x` and a like tensor from another node, with those two operands."""
        for node in (node for node in self.readers_of(x) if node.function is function):
            for own, other in node.args, node.args[::-1]:
                is_pair = is_reshape_of(own, x) and isinstance(other, Tensor) and own.shape == other.shape
                if is_pair and own.dtype is other.dtype and self.maker_of(other) is not self.maker_of(x):
                    yield node, own, other

    def before_cast(self, x: Any) -> Tensor | None:
        """If `x` is a view of a cast or a copy, the same view of its source, where that is laid out alike."""
        if not ((node := self.maker_of(x)) and node.function in CASTS and x.dtype is node.result.dtype):
            return None
        source, result = layout_of(node.args[0]), layout_of(node.result)
        if source.axes != result.axes or not self.is_repeatable(node):
            return None
        return node.args[0].as_strided(x.shape, x.stride(), source.offset + x.storage_offset())

    def casts_of(self, x: Any) -> list[Any]:
        """`x`, and then what it was before each copy, and each cast among fp32 and the half types."""
        chain = [x]
        while (source := self.before_cast(chain[-1])) is not None and {source.dtype, x.dtype} <= FLOAT_TYPES:
            chain.append(source)
        return chain

    def uncast(self, x: Any) -> Any:
        return self.casts_of(x)[-1]

    def replace(self, olds: Sequence[Node], *news: Node) -> bool:
        """Puts new nodes in the place of old ones, and says if it could. They make each old result that is read.

        Nodes that lie between the old ones go before the new ones, or after them if they must. It cannot be done if one
        would have to do both, or would come too late for a node whose work the new ones may repeat.
        """
        places = sorted(map(self.nodes.index, olds))
        first, last = places[0], places[-1]
        before, after, passed, late = list[Node](), list[Node](), list[Node](), set[int]()
        for node in self.nodes[first : last + 1]:
            if any(map(node.conflicts_with, after)):
                return False
            if node not in olds and late.isdisjoint(node.reads) and not any(map(node.conflicts_with, passed)):
                before.append(node)
                continue
            after += [] if node in olds else [node]
            passed.append(node)
            late |= node.makes
        if any(new.reads & node.makes for new in news for node in after):
            return False
        self.nodes[first : last + 1] = [*before, *news, *after]
        self._makers.update((storage, new) for new in news for storage in new.makes)
        self.is_edited = True
        return True

    def fuse(self, nodes: Sequence[Node], launch: Any, *scratch: Tensor) -> bool:
        """Replaces the nodes with one launch, which writes all that they did, and perhaps some `scratch` too."""
        results, changed = (x for node in nodes for x in node.results), [x for node in nodes for x in node.changed]
        return self.replace(nodes, Node.of(launch, names_of(nodes), *results, *scratch, changed=changed))
