"""A twin of a model whose attention can be recorded. transformers' flash attention unpads its input on the host."""

import copy
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

RECORDABLE = ("sdpa", "eager", None)


def implementation_of(module: nn.Module) -> str | None:
    return getattr(vars(module).get("config"), "_attn_implementation", None)


def is_flash(implementation: str | None) -> bool:
    return isinstance(implementation, str) and "flash" in implementation and "paged" not in implementation


def without_flash_attention(model: Any) -> Any:
    """The model itself, or a twin that shares its weights and has the same attention through SDPA or eager code."""
    if not any(is_flash(implementation_of(module)) for module in model.modules()):
        return model

    def edit(config: Any) -> None:
        if is_flash(config._attn_implementation):
            is_capped = getattr(config, "attn_logit_softcapping", None)  # which SDPA cannot do
            config._attn_implementation_internal = "sdpa" if model._supports_sdpa and not is_capped else "eager"

    return with_configs(model, edit)


def with_configs(model: Any, edit: Callable[[Any], None]) -> Any:
    """A twin that shares the model's weights, and has an edited copy of each config."""
    configs: dict[int, Any] = {}

    def config_twin(config: Any) -> Any:
        if id(config) not in configs:
            twin = configs[id(config)] = copy.copy(config)
            vars(twin).update({name: config_twin(x) for name in config.sub_configs if (x := vars(twin).get(name))})
            edit(twin)
        return configs[id(config)]

    def module_twin(module: nn.Module) -> nn.Module:
        twin = object.__new__(type(module))
        state = vars(twin)
        for name, value in vars(module).items():
            is_bound = isinstance(value, MethodType) and value.__self__ is module
            state[name] = MethodType(value.__func__, twin) if is_bound else value
        if getattr(type(state.get("forward")), "only_replays", False):  # it would run the original
            del state["forward"]
        state["_modules"] = {
            name: None if child is None else module_twin(child) for name, child in module._modules.items()
        }
        if hasattr(state.get("config"), "sub_configs"):
            state["config"] = config_twin(state["config"])
        return twin

    twin = module_twin(model)
    vars(twin).pop("forward", None)  # a wrapper of the root's would run the original
    return twin
