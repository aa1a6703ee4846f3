"""Compiles and links the library, reusing every object whose inputs have not changed."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from buildtools import toolkit

FLAGS = ["-std=c++17", "-O3", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def with_headers(source: Path, root: Path) -> set[Path]:
    includes = re.findall(r'^#include "(.+)"', source.read_text(encoding="utf-8"), re.MULTILINE)
    return {source}.union(*(with_headers(root / name, root) for name in includes))


def fingerprint(source: Path, root: Path, settings: list[str]) -> str:
    """By content, not by time or path: pip builds each time in a new environment."""
    digest = hashlib.sha256(repr(settings).encode())
    for path in sorted(with_headers(source, root)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def build_library(root: Path, cache: Path, library: Path) -> None:
    nvcc = toolkit.system_nvcc() or toolkit.pypi_nvcc()
    version = toolkit.ask(nvcc, "--version")
    targets = toolkit.targets(os.environ.get("TORCH_CUDA_ARCH_LIST"), toolkit.supported_architectures(nvcc))
    print(f"fastpatch: using {nvcc} for {' '.join(targets)}", flush=True)
    ffi = importlib.metadata.distribution("apache-tvm-ffi")
    flags = [*FLAGS, *(f"-gencode=arch={target.replace('sm_', 'compute_')},code={target}" for target in targets)]
    flags.append(f'-DFASTPATCH_ARCHITECTURES="{" ".join(targets)}"')
    if "sm_90a" in targets:
        flags.append("-DFASTPATCH_HAS_SM90A")
    includes = [f"-I{root}", f"-I{ffi.locate_file('tvm_ffi/include')}"]

    def compile_one(source: Path) -> Path:
        settings = [version, *flags, ffi.version if source.parent.name == "bindings" else ""]
        target = cache / f"{source.parent.name}-{source.stem}-{fingerprint(source, root, settings)}.o"
        if not target.exists():
            print(f"fastpatch: compiling {source.relative_to(root)}", flush=True)
            unfinished = target.with_suffix(".unfinished")
            subprocess.run([nvcc, *flags, *includes, "-c", source, "-o", unfinished], check=True)
            unfinished.replace(target)
        return target

    cache.mkdir(parents=True, exist_ok=True)
    library.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS", len(os.sched_getaffinity(0))))) as pool:
        objects = list(
            pool.map(compile_one, [*sorted(root.glob("kernels/*.cu")), *sorted(root.glob("bindings/*.cpp"))])
        )
    # The runtime is static and hidden, so it cannot clash with torch's. PyPI's toolkit keeps it in lib/, not lib64/.
    link = ["-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL", "-Wno-deprecated-gpu-targets", "-ltvm_ffi"]
    folders = [f"-L{nvcc.parent.parent / 'lib'}", f"-L{ffi.locate_file('tvm_ffi/lib')}"]
    subprocess.run([nvcc, *objects, *folders, *link, "-o", library], check=True)
