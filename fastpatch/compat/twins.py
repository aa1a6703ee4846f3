"""Copies of a model's modules that share its weights. A recording may edit one, unseen by any other thread."""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from fastpatch.compat import wrappers


def twin_of(
    model: Any,
    edit_config: Callable[[Any], None] | None = None,
    *,
    given: dict[nn.Module, nn.Module] | None = None,
    keeps_wrapper: bool = False,
) -> Any:
    """Each module has attributes and tables of its own. With `edit_config`, it has an edited copy of its config too.

    Some modules may have their twins `given`. An unknown wrapper of the root's forward may run the original, and so
    is left out unless the twin `keeps_wrapper`.
    """
    configs: dict[int, Any] = {}
    twins = dict(given or {})

    def config_twin(config: Any) -> Any:
        if edit_config and id(config) not in configs:
            twin = configs[id(config)] = copy.copy(config)
            vars(twin).update({name: config_twin(x) for name in config.sub_configs if (x := vars(twin).get(name))})
            edit_config(twin)
        return configs.get(id(config), config)

    def module_twin(module: nn.Module) -> nn.Module:
        if module in twins:
            return twins[module]
        twin = twins[module] = object.__new__(type(module))
        state = vars(twin)
        state.update({name: _rebound(value, module, twin) for name, value in vars(module).items()})
        forward: Any = vars(module).get("forward")
        if _is_ours(forward) and forward.inner is None:
            del state["forward"]
        elif forward is not None:
            state["forward"] = _rebound_forward(forward, module, twin)
        state["_parameters"], state["_buffers"] = dict(module._parameters), dict(module._buffers)
        state["_modules"] = {name: None if x is None else module_twin(x) for name, x in module._modules.items()}
        if hasattr(state.get("config"), "sub_configs"):
            state["config"] = config_twin(state["config"])
        return twin

    twin = module_twin(model)
    if not keeps_wrapper:
        vars(twin).pop("forward", None)
    twins.clear()  # the functions above are in a cycle with it
    return twin


def _is_ours(forward: Any) -> bool:
    return hasattr(type(forward), "is_stock_in_eval")


def _rebound_forward(forward: Any, module: nn.Module, twin: nn.Module) -> Any:
    """Without our wrappers, and with trainers' wrappers around the twin. Either would run the original."""
    rebind = functools.partial(_rebound_forward, module=module, twin=twin)
    if _is_ours(forward):
        return rebind(forward.__wrapped__)
    if type(forward) is MethodType and forward.__self__ is module:
        return MethodType(rebind(forward.__func__), twin)
    return _rebound(wrappers.rewrapped(forward, rebind), module, twin)


def _rebound(value: Any, module: nn.Module, twin: nn.Module) -> Any:
    """A method of the module's, as the twin's. accelerate binds its wrappers with `partial`."""
    if type(value) is MethodType and value.__self__ is module:
        return MethodType(value.__func__, twin)
    if type(value) is functools.partial and value.args and value.args[0] is module:
        return functools.partial(value.func, twin, *value.args[1:], **value.keywords)
    return value
