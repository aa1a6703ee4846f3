"""The functions that are known to treat each token alone, and on which axes. Any other is taken to mix tokens."""

from typing import Any

from fastpatch.ops.activation.gated_activation import gated_activation
from fastpatch.ops.norm.norm_kernel import norm
from fastpatch.programs.symbolic.lines import Call


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("transpose permute movedim swapaxes t T mT unsqueeze chunk split unbind narrow select getitem")
RESHAPES = _names("view reshape flatten unflatten expand")  # Only these may take a size that counts tokens.
CASTS = _names("to type type_as float half bfloat16 double long int bool contiguous clone detach")
ELEMENTWISE = _names(
    """add radd sub rsub mul rmul div truediv rtruediv rdiv neg pow square sqrt rsqrt reciprocal abs exp expm1 log log1p
    floor ceil round sign sin cos tanh erf sigmoid logsigmoid relu leaky_relu elu gelu silu mish softplus clamp clip
    clamp_min clamp_max maximum minimum addcmul lerp eq ne lt le gt ge and or invert where masked_fill empty_like
    zeros_like ones_like dropout gated_activation"""
)

# These take one operand of tokens, at this place among their tensors, and weights. They work on its last axis.
WITH_WEIGHTS = {"linear": 0, "matmul": 0, "mm": 0, "addmm": 1, "layer_norm": 0, "rms_norm": 0, "fastpatch_norm": 0}

# These work along the axes that an argument names, which stands at this place if it is no keyword.
_ALONG_AN_AXIS = {
    **dict.fromkeys(_names("softmax log_softmax sum mean var max min amax amin argmax cumsum sort"), 1),
    **dict.fromkeys(_names("cat concat stack glu gather scatter"), 1),
    **dict.fromkeys(_names("topk repeat_interleave"), 2),
}
_OUR_OPS = {gated_activation: "gated_activation", norm: "fastpatch_norm"}


def name_of(function: Any) -> str:
    """Without its underscores, so that a function, its operator and its form in place have one name."""
    home = getattr(function, "__module__", None) or "torch"
    is_torchs = home.partition(".")[0] == "torch" and not home.startswith("torch._ops")
    return _OUR_OPS.get(function) or (function.__name__.strip("_") if is_torchs else "")


def axes_worked_on(name: str, call: Call) -> list[int] | None:
    """Of the first operand. None if the function may work on any."""
    if name in ("layer_norm", "rms_norm"):
        shape = call.args[1] if len(call.args) > 1 else call.kwargs["normalized_shape"]
        return [-len(shape)] if isinstance(shape, tuple | list) else None
    if name in ("matmul", "mm"):
        return [-1] if len(call.args) == 2 and len(call.args[1].shape) == 2 else None
    if name in WITH_WEIGHTS:
        return [-1]
    if name not in _ALONG_AN_AXIS:
        return None
    axes = call.kwargs.get("dim", next(iter(call.args[_ALONG_AN_AXIS[name] :]), -1 if name == "topk" else None))
    listed: list[Any] = list(axes) if isinstance(axes, tuple | list) else [axes]
    return listed if listed and all(type(axis) is int for axis in listed) else None
