"""How a layer gets a program for a call that only a capture makes.

In a capture transformers builds masks that it would otherwise drop, so a layer may get arguments that no eager call has
given it. Nothing can be traced there, as no tensor has values. So the capture is given up, the layer is called on
made-up tensors of the same layouts, and the capture begins again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpatch.compat import caches
from fastpatch.graphs.failures import NotNow
from fastpatch.ops.core.operands import byte_span
from fastpatch.patching.programs.call import LayerCall

_SHARE_OF_TRUE = 0.9  # in a made-up mask


def _made_up(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random floats, a mask with some holes, or zeros, which are valid as any index."""
    values = torch.zeros(byte_span(like).stop // like.itemsize, dtype=like.dtype, device=like.device)
    if like.is_floating_point():
        values.normal_(generator=generator)
    elif like.dtype is torch.bool:
        values.bernoulli_(_SHARE_OF_TRUE, generator=generator)
    return values.as_strided(like.shape, like.stride(), like.storage_offset()).requires_grad_(like.requires_grad)


class ProgramMissing(NotNow):
    """`forward` takes the arguments of the `call`, and traces it if no capture is under way."""

    def __init__(self, forward: Callable[..., Any], call: LayerCall) -> None:
        super().__init__("a layer had no program for its capture")
        self._forward, self._call, self._has_gradients = forward, call, torch.is_grad_enabled()

    def call_to_trace(self) -> Callable[[], None]:
        """A call like the one that the capture met, which touches none of its tensors."""
        call, forward, has_gradients = self._call, self._forward, self._has_gradients
        generators = {x.device: torch.Generator(x.device).manual_seed(0) for x in call.given}
        swaps: dict[int, Any] = {id(x): _made_up(x, generators[x.device]) for x in call.given}
        args, kwargs = call.arguments_with(None if call.cache is None else caches.shallow_copy(call.cache), swaps)

        def run() -> None:
            with torch.set_grad_enabled(has_gradients):
                forward(*args, **kwargs)

        return run
