"""Loads the CUDA library on first use, and says why it cannot serve a GPU."""

import functools
import re
from pathlib import Path
from typing import Any

import torch

from fastpatch.ops.core.garbage import without_garbage_collection

PATH = Path(__file__).parents[1] / "libfastpatch.so"
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir <fastpatch source>"


@functools.cache
def _module() -> Any:
    with without_garbage_collection():
        import tvm_ffi  # not at the top: a broken install must not break `import fastpatch`

    return tvm_ffi.load_module(str(PATH))


class _Kernels:
    """The library's functions. Each becomes a plain attribute, the cheapest lookup that Python has."""

    def __getattr__(self, name: str) -> Any:
        function = _module().get_function(name)
        setattr(self, name, function)
        return function


kernels = _Kernels()


def load_problem() -> str | None:
    if not PATH.exists():
        return f"it was installed without its CUDA library; on Linux, with FASTPATCH_NO_CUDA unset, run {_REINSTALL}"
    try:
        _module()
    except Exception as error:
        return f"its CUDA library does not load ({str(error).strip()}); run {_REINSTALL}"
    return None


@functools.cache
def device_problem(index: int) -> str | None:
    """The cause and the cure if kernels cannot run on this GPU, else None."""
    if torch.version.hip:
        return "its kernels are for NVIDIA GPUs, and this is a ROCm build of torch"
    if problem := load_problem():
        return problem
    error = kernels.device_error(index)
    if not error:
        return None
    if error == "cudaErrorInsufficientDriver":
        cuda = kernels.cuda_version() // 1000
        return (
            f"the NVIDIA driver is missing or too old for CUDA {cuda}, which built the library; "
            f"update it, or point CUDA_HOME at an older toolkit and run {_REINSTALL}"
        )
    if error in ("cudaErrorNoKernelImageForDevice", "cudaErrorInvalidDeviceFunction", "cudaErrorUnsupportedPtxVersion"):
        major, minor = torch.cuda.get_device_capability(index)
        if (major, minor) < (7, 5):
            return f"its kernels need compute capability 7.5, and this GPU has {major}.{minor}"
        return _not_built_for(major, minor)
    return f"CUDA reports {error} for GPU {index}; check it with nvidia-smi"


def ptx_notice(index: int) -> str | None:
    """The cause and the cure if a working GPU has no machine code in the library, and so runs on its PTX."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"sm_(\d+)(\d)", str(kernels.architectures()))
    if any(int(built_major) == major and int(built_minor) <= minor for built_major, built_minor in built):
        return None
    return _not_built_for(major, minor)


def _not_built_for(major: int, minor: int) -> str:
    return (
        f"the library was built for {kernels.architectures()}, not for this GPU; set TORCH_CUDA_ARCH_LIST="
        f"{major}.{minor} (or All, to share the install among different GPUs) and run {_REINSTALL}"
    )


@functools.cache
def _code_version(index: int) -> int:
    return 0 if device_problem(index) else kernels.code_version(index)


@torch.compiler.assume_constant_result
def has_tensor_cores(index: int) -> bool:
    """Whether the code that this GPU runs has sm_80's instructions. PTX for 7.5 lacks them on any GPU."""
    return _code_version(index) >= 80


@functools.cache
def _runs_hopper_code(index: int) -> bool:
    is_hopper = not device_problem(index) and torch.cuda.get_device_capability(index)[0] == 9
    return is_hopper and "sm_90a" in kernels.architectures()


@torch.compiler.assume_constant_result
def has_wgmma(index: int) -> bool:
    """Whether the code that this GPU runs has Hopper's warpgroup products."""
    return _runs_hopper_code(index)
