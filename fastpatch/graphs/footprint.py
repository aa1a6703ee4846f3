"""Notes the older memory that a run reads and writes, so that a graph can keep it alive and a trial can be undone."""

import contextlib
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from fastpatch.ops.core.dispatch import Interceptor
from fastpatch.ops.core.operands import looked_up, storage_of, tensors_in, written_by


def _without_repeats(x: Tensor) -> Tensor:
    return x[tuple(slice(1 if stride == 0 else None) for stride in x.stride())]


class Footprint(Interceptor):
    """Watches one run. With `undoes`, leaving it puts back what the run changed in place.

    It hands each operator straight to `inner`, as a trip through torch's dispatcher takes longer than both.
    """

    def __init__(self, inner: Interceptor, *, undoes: bool) -> None:
        super().__init__()
        self._inner = inner
        self.storages: dict[int, UntypedStorage] = {}  # that were there before the run
        self.written: list[Tensor] = []  # views of some of those
        self.table_sizes: set[int] = set()  # of the axes of those that an index looks into
        self._made: set[int] = set()
        self._originals: list[tuple[Tensor, Tensor]] | None = [] if undoes else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented  # a quantised weight turns this into plain operators, which come back here
        kwargs = kwargs or {}
        for x in tensors_in((*args, *kwargs.values())):
            if x.layout is torch.strided and (key := storage_of(x)) not in self._made:
                self.storages[key] = x.untyped_storage()
        for axis, _ in looked_up(func, args):
            if args[0].dim() and storage_of(args[0]) in self.storages:
                self.table_sizes.add(args[0].shape[axis])
        for x in written_by(func, args, kwargs):
            if storage_of(x) in self.storages:
                self.written.append(x := _without_repeats(x))
                if self._originals is not None:
                    with torch._C._DisableTorchDispatch():  # or fusion would differ from the capture's
                        self._originals.append((x, x.clone()))
        result = self._inner.__torch_dispatch__(func, types, args, kwargs)
        for x in tensors_in((result,)):
            if x.layout is torch.strided and (key := storage_of(x)) not in self.storages:
                self._made.add(key)
        return result

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        while self._originals:
            x, original = self._originals.pop()
            mode = torch.inference_mode() if x.is_inference() else contextlib.nullcontext()
            with mode, torch._C._DisableTorchDispatch():  # A fused run that has failed would never launch it.
                x.copy_(original)
