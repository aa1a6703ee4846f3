"""The nodes that have been traced and not yet launched.

The model's code is handed unwritten tensors, and the nodes get a stand-in for each. When the code needs a value, or a
layer ends, all the nodes are rewritten together, and those that are due run as a program. The program writes into the
tensors that the code still holds. What it has let go of is stored only between two launches, or not at all.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fastpatch.ops.core.operands import storage_of, unowned, view_in
from fastpatch.ops.norm.norm_kernel import ADD_AFTER, NormCall, norm, norm_then_add
from fastpatch.programs.decode import rewrite
from fastpatch.programs.decode.patterns.prologue import fits_prologue
from fastpatch.programs.decode.plan import Run
from fastpatch.programs.decode.trace import Node, Trace, needed
from fastpatch.programs.decode.views import share_memory
from fastpatch.programs.draft import Draft


class OpenNorm(NamedTuple):
    """A norm that ends a layer. It is left unwritten, so that the next layer's first launch can take it in."""

    call: NormCall
    out: Tensor


def _mapped(function: Callable[[Tensor], Tensor], values: Sequence[Any]) -> list[Any]:
    return [function(x) if isinstance(x, Tensor) else _mapped(function, x) if type(x) is list else x for x in values]


def _is_never_left(node: Node) -> bool:
    """A launch of ours runs at the next chance, so that the patterns only ever start from plain operators."""
    return node.has_effect or bool(node.outputs)


def _with_pointwise(nodes: list[Node], due: list[Node]) -> list[Node]:
    """The due nodes, and the pointwise ones that read nothing else, as those share a launch."""
    chosen, unwritten = set(due), set[int]()
    for node in nodes:
        if node.is_pointwise and unwritten.isdisjoint(node.reads):
            chosen.add(node)
        elif node not in chosen:
            unwritten |= node.makes
    return [node for node in nodes if node in chosen]


class Backlog:
    def __init__(self, run: Run) -> None:
        self.nodes: list[Node] = []
        self.draft: Draft | None = None  # of a layer's program, which is given all that is launched
        self._run = run
        self._stand_ins = weakref.WeakKeyDictionary[UntypedStorage, Tensor]()  # of what the code holds unwritten
        self._unread = weakref.WeakSet[UntypedStorage]()  # those among the stand-ins that no operator has been given

    def is_unwritten(self, x: Tensor) -> bool:
        return x.untyped_storage() in self._stand_ins

    def traced(self, x: Tensor) -> Tensor:
        """The tensor by which a node knows this one."""
        if (whole := self._stand_ins.get(x.untyped_storage())) is not None:
            self._unread.discard(whole.untyped_storage())
            return view_in(whole.untyped_storage(), x)
        return x.detach() if type(x) is Tensor else x  # The code may give its own object other data.

    def maker_of(self, x: Tensor) -> Node | None:
        whole = self._stand_ins.get(x.untyped_storage())
        return None if whole is None else next(node for node in reversed(self.nodes) if storage_of(whole) in node.makes)

    def add(self, function: Any, args: Sequence[Any], results: Sequence[Tensor], **fields: Any) -> None:
        """Each result is all of its memory. If it has been a result before, it now names the new value."""
        args, stand_ins = _mapped(self.traced, args), list(map(unowned, results))
        self.nodes.append(Node(function, tuple(args), stand_ins, **fields))
        for x, stand_in in zip(results, stand_ins, strict=True):
            self._stand_ins[x.untyped_storage()] = stand_in
            self._unread.add(stand_in.untyped_storage())
            self._run.made.update((x.untyped_storage(), stand_in.untyped_storage()))

    def launch_for(self, operands: Sequence[Tensor], changed: Sequence[Tensor]) -> None:
        """Launches what must come before an operator that runs at once."""
        with torch._C._DisableTorchDispatch():
            call = Node(None, tuple(map(self.traced, operands)), changed=list(map(self.traced, changed)))

        def choose(trace: Trace) -> list[Node]:
            due = needed(trace.nodes, call.reads, lambda x: _is_never_left(x) or share_memory(call.changed, x.operands))
            return _with_pointwise(trace.nodes, due) if due and due[-1].is_pointwise else due

        if any(not call.reads.isdisjoint(node.makes) or node.conflicts_with(call) for node in self.nodes):
            self._launch(choose)

    def launch_all(self) -> None:
        self._launch(lambda trace: trace.nodes)

    def end_stretch(self, *, leaves_norm: bool = True) -> OpenNorm | None:
        """Launches all but a last norm, and the values that a pattern has made needless, such as attention's weights.

        The norm is no longer in the backlog, and must be given to `resume`.
        """
        open_norms: list[Node] = []

        def choose(trace: Trace) -> list[Node]:
            unread = {storage._cdata for storage in self._unread}.intersection(trace.held)
            for node in trace.calls_of(norm, norm_then_add) if leaves_norm and self._run.allows("mlp") else ():
                if node.makes <= unread and fits_prologue(trace, node):
                    open_norms[:] = [node]
            unread.difference_update(*(node.makes for node in open_norms))
            return _with_pointwise(trace.nodes, needed(trace.nodes, unread, _is_never_left))

        self._launch(choose)
        if not open_norms or len(self.nodes) > 1:
            return None
        (node,), ((storage, _),) = self.nodes, self._stand_ins.items()
        self.nodes.clear()
        self._stand_ins.clear()
        return OpenNorm(NormCall(*node.args), view_in(storage, node.result))

    def resume(self, open_norm: OpenNorm | None) -> None:
        if open_norm:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.add(norm_then_add if open_norm.call.fusion == ADD_AFTER else norm, open_norm.call, [open_norm.out])

    def _launch(self, choose: Callable[[Trace], list[Node]]) -> None:
        """`choose` picks the due nodes from the fused trace. The others stay, and then read real tensors."""
        if not self.nodes:
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            with torch._C._DisableTorchDispatch():
                held = {storage_of(x): storage for storage, x in self._stand_ins.items()}
                rewrite.fuse(trace := Trace(self.nodes, held.keys(), self._run))
                due = dict.fromkeys(choose(trace))
                self.nodes = [node for node in trace.nodes if node not in due]
                kept = held.keys() | {storage for node in self.nodes for storage in node.reads}
                stored = [x for node in due for x in node.results if storage_of(x) in kept]
                rewrite.lower(trace := Trace(list(due), set(map(storage_of, stored)), self._run))
            memory = [self._memory_for(x, held.get(storage_of(x))) for x in stored]
            self._execute(trace.nodes, stored, memory)
            storages = {storage_of(x): real.untyped_storage() for x, real in zip(stored, memory, strict=True)}

            def written(x: Tensor) -> Tensor:
                return view_in(storages[storage_of(x)], x) if storage_of(x) in storages else x

            self.nodes = [replace(node, args=tuple(_mapped(written, node.args))) for node in self.nodes]

    def _memory_for(self, x: Tensor, held: UntypedStorage | None) -> Tensor:
        if held is None:
            self._run.made.add((memory := x.new_empty_strided(x.shape, x.stride())).untyped_storage())
            return memory
        del self._stand_ins[held]
        return view_in(held, x)

    def _execute(self, launches: list[Node], stored: list[Tensor], memory: list[Tensor]) -> None:
        drafts = [own := Draft(stored)]
        if self.draft:
            drafts.append(self.draft)
            for x, real in zip(stored, memory, strict=True):
                self.draft.add_stand_in(x, real)
        for node, draft in itertools.product(launches, drafts):
            draft.add(node.name, node.function, (node.args, node.kwargs), node.returned, node.outputs, node.changed)
        own.finish(None).run(memory)
        self._run.plan.launched += (node.name for node in launches if node.results or node.changed)
        self._run.note_changes(x for node in launches for x in node.changed)
