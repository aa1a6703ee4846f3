"""What we rely on in the `kernels` library, through which transformers puts hub kernels on a model.

It gives a module an instance `forward` and notes the repository that it came from. For a function such as the rotary
one, each module that calls it keeps a small module of its own, which is treated in the same way.

If the library no longer looks like this, no forward counts as the hub's, and such modules stay as they are.
"""

import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from torch import nn

REPOSITORY = "_kernel_repo"
FUNCTIONS = "_kernel_funcs"
MXFP4_HOME = "transformers.integrations.mxfp4"


def _loaded_layers() -> Mapping[object, type[nn.Module]]:
    """By repository. What was never imported has loaded nothing."""
    return getattr(sys.modules.get("kernels._internals.layer.layer"), "_CACHED_LAYER", {})


def holds_mxfp4_experts(module: nn.Module) -> bool:
    """Whether it is a block of gpt-oss that runs on the hub's Triton kernels."""
    kind = getattr(sys.modules.get(MXFP4_HOME), "Mxfp4GptOssExperts", ())
    return "experts" in module._modules and isinstance(module._modules["experts"], kind)


def _mxfp4_forward(module: nn.Module) -> Any:
    """transformers 5.17 gives such a block an instance `forward`, where later versions give it another class."""
    return getattr(sys.modules[MXFP4_HOME], "mlp_forward", None) if holds_mxfp4_experts(module) else None


def is_hub_package(name: str) -> bool:
    """Whether the library imported a hub kernel under this name."""
    loaded: Any = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)
    return any(kernel.module.__name__ == name for kernel in loaded())


def is_replaceable(module: nn.Module) -> bool:
    """Whether the library may put a hub kernel on it, now or at a later train() or eval()."""
    return hasattr(type(module), "kernel_layer_name")


def is_hub_forward(module: nn.Module, forward: object) -> bool:
    """Whether `forward` is that of a hub layer, bound to `module`."""
    if type(forward) is not MethodType or forward.__self__ is not module:
        return False
    return forward.__func__ in (_mxfp4_forward(module), *(x.forward for x in list(_loaded_layers().values())))


def chosen_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The hub's forward that the library last chose for `module`, if it chose one."""
    layer = _loaded_layers().get(vars(module).get(REPOSITORY))
    forward = _mxfp4_forward(module) if layer is None else layer.forward
    return None if forward is None else MethodType(forward, module)


def functions_of(module: nn.Module) -> Mapping[str, nn.Module]:
    """The modules through which this module's calls of hub-replaceable functions go."""
    return module.__dict__.get(FUNCTIONS, {})


def stock_functions(module: nn.Module) -> dict[str, Any]:
    """The attributes with which a copy of `module` calls those functions as transformers wrote them."""
    functions = functions_of(module)
    return {FUNCTIONS: {name: type(function)() for name, function in functions.items()}} if functions else {}
