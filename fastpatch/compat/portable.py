"""A twin of a model whose attention can be recorded. transformers' flash attention unpads its input on the host."""

from typing import Any

from torch import nn

from fastpatch.compat.twins import twin_of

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

    return twin_of(model, edit)
