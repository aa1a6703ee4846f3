"""torch's own check of each custom op's schema, fake kernel and gradient, on the sanitizer's calls."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import sanitize
from fastpatch.ops.core.library import has_wgmma

pytestmark = pytest.mark.gpu


class FirstCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fastpatch":
            self.arguments.setdefault(func, args)
        return func(*args, **(kwargs or {}))


def test_every_op(monkeypatch, request):
    if not has_wgmma(0):
        pytest.skip("some ops have a kernel only on Hopper")
    monkeypatch.setenv("FASTPATCH_PORTABLE_ATTENTION", "0")  # to be restored
    with FirstCalls() as calls:
        for launch in sanitize.LAUNCHES:
            launch()
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fastpatch::")}
    assert {op.name() for op in calls.arguments} == registered - {"fastpatch::copy_pages_reference"}  # no kernel
    # This fills new tensors, without which the unused ends of block lists would differ from call to call.
    torch.use_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    failures = []
    for op, arguments in calls.arguments.items():
        trains = torch._library.custom_ops._maybe_get_opdef(op)._backward_fn is not None
        arguments = tree_map_only(
            torch.Tensor, lambda x, t=trains: x.detach().requires_grad_(t and x.requires_grad), arguments
        )
        results = torch.library.opcheck(op, arguments, raise_exception=False)
        failures += [f"{op}, {check}: {result!r}" for check, result in results.items() if result != "SUCCESS"]
    assert not failures, "\n".join(failures)
