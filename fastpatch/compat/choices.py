"""Names the choice of the user's that lies behind a step of a library's code which no graph can hold."""

from collections.abc import Sequence

from torch import nn

DRAWS = "draws random numbers"


def reason_for(action: str, modules: Sequence[nn.Module]) -> str | None:
    """`modules` are those that were running, the innermost first. None if no choice is known."""
    if any(type(module).__name__ == "Linear8bitLt" for module in modules):
        return "its 8-bit weights run on bitsandbytes' kernel, which picks outliers on the host"
    if action != DRAWS or not modules:
        return None
    if isinstance(modules[0], nn.Dropout) and any("lora_dropout" in module._modules for module in modules):
        return "LoRA's dropout is on"
    return "dropout or another random step of training mode is on" if modules[0].training else None
