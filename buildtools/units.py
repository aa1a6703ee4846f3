"""Cuts csrc/ into translation units, each with only the flags that affect it, so that builds share the most."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

FLAGS = ("-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden")
# Below sm_80, CUDA 12.0 and 12.1 have no bf16 arithmetic. Without the operators anywhere, any build finds a use.
KERNEL_FLAGS = ("--expt-relaxed-constexpr", "-D__CUDA_NO_BFLOAT16_OPERATORS__", "-D__CUDA_NO_BFLOAT162_OPERATORS__")
# These start first, so that no core is left waiting for one at the end.
SLOWEST = ("norm_backward", "attention_wgmma", "norm", "rope", "attention_backward", "attention_mma", "bindings")


@dataclass(frozen=True)
class Unit:
    name: str
    sources: tuple[Path, ...]
    flags: tuple[str, ...]
    other_inputs: str = ""  # what else decides the object, such as the version of a library's headers

    def key(self, root: Path, compiler: str) -> str:
        """A hash of contents, not of times or locations: pip builds each time in a new environment."""
        files = [(str(path.relative_to(root)), path.read_bytes()) for path in with_headers(self.sources, root)]
        digest = hashlib.sha256(repr((compiler, self.flags, self.other_inputs, files)).encode())
        return f"{self.name}-{digest.hexdigest()[:32]}"


def with_headers(sources: Sequence[Path], root: Path) -> list[Path]:
    """The sources and every header of ours that they reach."""
    found, unread = set(), list(sources)
    while unread:
        if (path := unread.pop()) not in found:
            found.add(path)
            names = re.findall(r'^\s*#\s*include\s*"(.+?)"', path.read_text(encoding="utf-8"), re.MULTILINE)
            unread += [root / name for name in names]
    return sorted(found)


def find_units(root: Path, targets: Sequence[str], ffi_version: str) -> list[Unit]:
    """One for each kernel file and one for all the bindings, the slowest first."""
    units = [_kernel_unit(source, root, targets) for source in sorted(root.glob("kernels/**/*.cu"))]
    units.append(Unit("bindings", tuple(sorted(root.glob("bindings/*.cpp"))), FLAGS, f"tvm-ffi {ffi_version}"))
    return sorted(units, key=lambda unit: SLOWEST.index(unit.name) if unit.name in SLOWEST else len(SLOWEST))


def _kernel_unit(source: Path, root: Path, targets: Sequence[str]) -> Unit:
    text = "".join(path.read_text(encoding="utf-8") for path in with_headers([source], root))
    macros = {"FASTPATCH_ARCHITECTURES": f'"{" ".join(targets)}"'}
    if "sm_90a" in targets:
        macros["FASTPATCH_HAS_SM90A"] = "1"
    defines = [f"-D{name}={value}" for name, value in macros.items() if name in text]
    if "__CUDA_ARCH_FEAT_SM90_ALL" not in text:
        # Plain sm_90 shares a pass of the compiler's front end with the PTX for 9.0, which sm_90a cannot.
        targets = [target.removesuffix("a") for target in targets]
    gencodes = sorted(f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}" for target in targets)
    return Unit(source.stem, (source,), (*FLAGS, *KERNEL_FLAGS, *gencodes, *defines))
