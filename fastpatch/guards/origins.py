"""Whose code a function is, which decides how closely it is examined."""

import enum
import functools
import sys
from types import FunctionType
from typing import Any

from fastpatch.compat import kernels, modeling, other_libraries


class Origin(enum.IntEnum):
    FRAMEWORK = enum.auto()  # Python's, torch's and ours. It is not looked into, but a name bound to it is guarded.
    PLUMBING = enum.auto()  # It serves a model's code. What it reads is guarded, but for its own global tables.
    LIBRARY = enum.auto()  # Model code of a known library. Its reads are guarded, and its only other effect is logging.
    USER = enum.auto()  # Any other code. It is skipped only if each line that ran can be vouched for.


_FRAMEWORKS = sys.stdlib_module_names.union(
    ("torch", "triton", "numpy", "fastpatch", "tvm_ffi", "packaging", "typing_extensions")
)
_FORMATS = "fastpatch.compat.formats."  # It reads a library's objects in the place of that library's code.
_OF_TORCH = "torch.nn.functional", "torch.nn.modules."
_PLUMBING = (*_OF_TORCH, "accelerate.", "huggingface_hub.", "pydantic.", _FORMATS, *modeling.PLUMBING)
_KERNEL_LIBRARIES = ("flash_attn", "flash_attn_interface", "fla", "causal_conv1d", "mamba_ssm", "liger_kernel")
_LIBRARIES = frozenset({"transformers", "peft", "trl", "bitsandbytes", "torchao", "einops", *_KERNEL_LIBRARIES})


@functools.cache
def origin_of(module_name: str | None) -> Origin:
    """Takes the name of a Python module."""
    name = module_name or ""
    package = name.partition(".")[0]
    if name.startswith(_PLUMBING + other_libraries.PLUMBING) and name != "torch.nn.modules.module":
        return Origin.PLUMBING
    if package in _FRAMEWORKS or name.startswith("namedtuple_"):
        return Origin.FRAMEWORK
    is_known = package in _LIBRARIES or name.startswith(other_libraries.MODEL_CODE) or kernels.is_hub_package(package)
    return Origin.LIBRARY if is_known else Origin.USER


def home_of(value: Any) -> str:
    """The Python module that defines a function or a class, or else the value's class. Decorators do not alter it."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__") or ""
    return (value if isinstance(value, type) else type(value)).__module__


def is_plumbing(module_name: str | None) -> bool:
    """Whether code from this Python module does none of a model's own maths."""
    return origin_of(module_name) <= Origin.PLUMBING
