"""Chooses, on each call of an op, among its reference, a direct kernel launch and the wrappers that torch needs."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily

from fastpatch.ops.core.library import device_problem
from fastpatch.ops.core.operands import tensors_in

HALF_TYPES = frozenset({torch.float16, torch.bfloat16})
FLOAT_TYPES = HALF_TYPES | {torch.float32}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

Gradients = Sequence[Tensor | None]
# (saved tensors, settings, incoming gradients, which tensors need one) -> a gradient or None for each tensor
Gradient = Callable[[Sequence[Any], Sequence[Any], Sequence[Tensor], Sequence[bool]], Gradients]

_OLDER_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")
_warned: set[str] = set()


@torch.compiler.assume_constant_result
def warn_once(message: str, stacklevel: int) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)


@torch.compiler.assume_constant_result
def constant_device_problem(index: int) -> str | None:
    """`device_problem` for code that torch.compile traces."""
    return device_problem(index)


def is_batching_gradients() -> bool:
    """Whether a backward pass runs under vmap, as with `is_grads_batched`, which uses torch's older kind."""
    return _are_functorch_transforms_active() or _dispatch_tls_is_dispatch_key_included(_OLDER_VMAP)


def is_transformed() -> bool:
    """Whether vmap, torch.func, forward-mode AD or torch.jit.trace is active. None would see a kernel launch."""
    return is_batching_gradients() or _is_tracing() or forward_ad._current_level >= 0


def launches_directly(x: Any, weight: Any, bias: Any) -> bool:
    """A cheap test that a kernel may be called on these values with no wrapper for autograd or tracing.

    The caller must still check the shapes and dtypes of `weight` and `bias`, and that they are on the GPU of `x`.
    """
    return (
        not is_compiling()
        and type(x) is Tensor
        and x.is_cuda
        and x.dtype in FLOAT_TYPES
        and type(weight) in PLAIN_TENSORS
        and weight.is_cuda
        and (bias is None or (type(bias) in PLAIN_TENSORS and bias.is_cuda))
        and not (is_grad_enabled() and (x.requires_grad or weight.requires_grad or getattr(bias, "requires_grad", 0)))
        and not (_len_torch_dispatch_stack() or is_transformed() or device_problem(x.get_device()))
    )


def is_plain_float(x: Any) -> bool:
    """Whether a patch may hand this to our kernels. Subclasses and tracers' proxies keep the stock steps."""
    return type(x) is Tensor and x.dtype in FLOAT_TYPES and not x.is_nested and x.dim() > 0


def is_plain_strided(x: Any) -> bool:
    """Whether `x` is a tensor whose values lie in its own storage, unlike those of a subclass or a sparse tensor."""
    return type(x) in PLAIN_TENSORS and x.layout is torch.strided


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode without torch's default import of torch._dynamo, which takes seconds and wraps every operator."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Interceptor(EagerDispatchMode):
    """A dispatch mode that also sees each of our ops as one call, on any device.

    It receives the op's Python function, which carries a `_schema` and a `reference`.
    """


def is_intercepted() -> bool:
    return bool(_len_torch_dispatch_stack()) and isinstance(_get_current_dispatch_mode(), Interceptor)


def hand_over(op: Callable[..., Any], *args: Any) -> Any:
    """Passes a call of one of our ops to the active `Interceptor`."""
    with _pop_mode_temporarily() as interceptor:
        return interceptor.__torch_dispatch__(op, (), args)


def define_op(
    name: str,
    schema: str,
    *,
    reference: Callable[..., Any],
    launch: Callable[..., Any],
    allocate: Callable[..., Any],
    dtypes: Collection[torch.dtype] = FLOAT_TYPES,
    gradient: Gradient | None = None,
    save: Callable[[Sequence[Any], Any], Sequence[Tensor | None]] | None = None,
    limit: Callable[..., str | None] | None = None,
    falls_back_by_design: Callable[..., bool] | None = None,
    is_listed: bool = False,
) -> Callable[..., Any]:
    """Returns the op as a function of its tensors (the first is never None), then its settings.

    `reference`, `launch` and `allocate` all take those arguments; `allocate` returns empty outputs. `limit` takes
    them too, and names what else the kernel refuses. `save(arguments, outputs)` picks what `gradient` needs: by
    default, the tensors. An op without a gradient uses its reference whenever one is needed. A program's backward
    half calls `save` once, on stand-ins with only a dtype, and gives `gradient` None for a result that nothing reads.

    A CUDA tensor that misses the kernel gives one warning, unless `falls_back_by_design(*arguments)` is true.
    An op `is_listed` if it allocates and launches as `launch_list.py` asks.
    """
    count = schema.partition("->")[0].count("Tensor")
    saved_of = save or (lambda arguments, _: arguments[:count])

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.settings = inputs[count:]
        ctx.save_for_backward(*saved_of(inputs, output))

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        assert gradient is not None
        return *gradient(ctx.saved_tensors, ctx.settings, grads, ctx.needs_input_grad), *[None] * len(ctx.settings)

    def forward(ctx: Any, *args: Any) -> Any:
        output = launch(*args)
        setup_context(ctx, args, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    differentiable: Any = type(f"fastpatch_{name}", (torch.autograd.Function,), methods)
    mutated = re.findall(r"!\)\?? (\w+)", schema)
    traceable = torch.library.custom_op(f"fastpatch::{name}", launch, mutates_args=mutated, schema=schema)
    traceable.register_fake(allocate)
    if gradient is not None:
        traceable.register_autograd(backward, setup_context=setup_context)

    def choose(*args: Any) -> Callable[..., Any]:
        """The function that serves these arguments, and any others with their layouts."""
        first, compiling = args[0], is_compiling()
        if not first.is_cuda or first.numel() == 0:
            return reference
        traced = compiling or _len_torch_dispatch_stack()
        needs_grad = False
        obstacle = constant_device_problem(first.get_device())
        if limit and not obstacle and (refused := limit(*args)):
            obstacle = f"{name} has none for {refused}"
        for tensor in args[:count]:
            if tensor is None:
                continue
            needs_grad = needs_grad or tensor.requires_grad
            if tensor.dtype not in dtypes:
                obstacle = f"{name} has none for {tensor.dtype}"
            # Tracers bring subclasses of their own, which the custom op handles.
            if type(tensor) not in PLAIN_TENSORS and (not traced or hasattr(tensor, "__tensor_flatten__")):
                obstacle = f"{name} has none for a {type(tensor).__name__}"
        if _are_functorch_transforms_active() if compiling else is_transformed():
            obstacle = "kernels do not run under torch.func, forward-mode AD or torch.jit.trace"
        needs_grad = needs_grad and is_grad_enabled()
        if needs_grad and gradient is None:
            obstacle = f"{name} has none for its gradient"
        if obstacle:
            if not (falls_back_by_design and falls_back_by_design(*args)):
                warn_once(f"fastpatch is using PyTorch instead of a CUDA kernel: {obstacle}", 5)
            return reference
        if traced:
            return call if not compiling and is_intercepted() else traceable
        return differentiable.apply if needs_grad else launch

    def call(*args: Any) -> Any:
        if not is_compiling() and is_intercepted():
            return hand_over(call, *args)
        return choose(*args)(*args)

    def into(outputs: Sequence[Tensor], *args: Any) -> None:
        """Writes the results to these contiguous tensors. It is for an op whose `launch` takes `outputs`."""
        if (chosen := choose(*args)) is launch:
            launch(*args, outputs=outputs)
        else:
            for output, result in zip(outputs, tensors_in([chosen(*args)]), strict=True):
                output.copy_(result)

    vars(call).update(reference=reference, allocate=allocate, choose=choose, into=into, is_listed=is_listed)
    vars(call).update(gradient=gradient, save=saved_of, tensor_count=count)
    vars(call)["_schema"] = torch._C.parse_schema(name + schema)
    return call


def gradients_of(function: Callable[..., Any], tensors: Sequence[Tensor | None], grad: Any) -> list[Tensor | None]:
    """The gradient of `function` for each tensor that is not None. It serves as the reference of a backward kernel."""
    present = {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}
    pull_back = torch.func.vjp(lambda given: function(*map(given.get, range(len(tensors)))), present)[1]
    return list(map(pull_back(grad)[0].get, range(len(tensors))))
