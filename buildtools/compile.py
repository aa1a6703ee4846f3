"""Compiles and links the library, reusing every object whose inputs have not changed."""

import importlib.metadata
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from buildtools import toolkit
from buildtools.architectures import choose_targets
from buildtools.cache import ObjectCache, user_folder
from buildtools.units import Unit, find_units

# The runtime is static and hidden, so it cannot clash with torch's.
LINK_FLAGS = ("-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL", "-Wno-deprecated-gpu-targets", "-ltvm_ffi")


def job_count() -> int:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not jobs.isdecimal() or int(jobs) < 1:
        raise ValueError(f"MAX_JOBS: expected a whole number of at least 1, got {jobs!r}")
    return int(jobs)


def build_library(root: Path, library: Path) -> None:
    nvcc = toolkit.system_nvcc() or toolkit.pypi_nvcc()
    targets = choose_targets(os.environ.get("TORCH_CUDA_ARCH_LIST"), toolkit.supported_architectures(nvcc))
    print(f"fastpatch: using {nvcc} for {' '.join(targets)}", flush=True)
    ffi = importlib.metadata.distribution("apache-tvm-ffi")
    includes = [f"-I{root}", f"-I{ffi.locate_file('tvm_ffi/include')}"]
    compiler, cache = toolkit.identity(nvcc), ObjectCache(user_folder())

    def make_object(unit: Unit, scratch: Path) -> Path:
        key = unit.key(root, compiler)
        target = scratch / f"{key}.o"
        if cache.fetch(key, target):
            return target
        print(f"fastpatch: compiling {unit.name}\n", end="", flush=True)  # one write, or threads mix their lines
        source = unit.sources[0]
        if len(unit.sources) > 1:
            source = scratch / f"{unit.name}{source.suffix}"
            source.write_text("".join(f'#include "{path.relative_to(root)}"\n' for path in unit.sources))
        subprocess.run([nvcc, *unit.flags, *includes, "-c", source, "-o", target], check=True)
        if unit.key(root, compiler) == key:  # a file that was edited meanwhile must not spoil later builds
            cache.store(key, target)
        return target

    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fastpatch-") as scratch, ThreadPoolExecutor(job_count()) as pool:
        objects = list(pool.map(lambda unit: make_object(unit, Path(scratch)), find_units(root, targets, ffi.version)))
        # PyPI's toolkit keeps the runtime in lib/, not lib64/.
        folders = [f"-L{nvcc.parent.parent / 'lib'}", f"-L{ffi.locate_file('tvm_ffi/lib')}"]
        subprocess.run([nvcc, *objects, *folders, *LINK_FLAGS, "-o", library], check=True)
    cache.trim()
