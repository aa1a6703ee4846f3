"""A library that is missing, broken or unfit never breaks the import, and its problem is told with the cure."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastpatch
from fastpatch.ops.core import library

USE = """
import sys, warnings, torch, fastpatch
model = fastpatch.patch_model(torch.nn.Sequential(torch.nn.LayerNorm(8))).to(sys.argv[1])
x = torch.randn(3, 8, device=sys.argv[1])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        torch.testing.assert_close(model(x), torch.nn.functional.layer_norm(x, [8]))
assert len(caught) == x.is_cuda, caught
report = fastpatch.patch_report(model)
assert report.backend == "torch"
print(caught[0].message if caught else report.backend_reason)
try:
    fastpatch.patch_model(model, strict=True)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize(("content", "cause"), [(None, "without its CUDA library"), (b"junk", "does not load")])
def test_missing_or_broken_library(tmp_path, device, content, cause):
    shutil.copytree(Path(fastpatch.__file__).parent, tmp_path / "fastpatch", ignore=shutil.ignore_patterns("*.so"))
    if content:
        (tmp_path / "fastpatch/ops" / library.PATH.name).write_bytes(content)
    output = subprocess.check_output([sys.executable, "-c", USE, device], cwd=tmp_path, text=True)
    assert output.count(cause) == output.count("pip install") == 2


@pytest.mark.skipif(not library.PATH.exists(), reason="installed without the CUDA library")
@pytest.mark.parametrize(
    ("error", "capability", "message"),
    [
        ("cudaErrorInsufficientDriver", (9, 0), "too old for CUDA 1.*update it"),
        ("cudaErrorNoKernelImageForDevice", (8, 6), "built for sm_.*TORCH_CUDA_ARCH_LIST=8.6"),
        ("cudaErrorUnsupportedPtxVersion", (12, 0), "built for sm_.*TORCH_CUDA_ARCH_LIST=12.0"),
        ("cudaErrorNoKernelImageForDevice", (7, 0), "need compute capability 7.5.*7.0"),
    ],
)
def test_an_unfit_gpu_is_explained(monkeypatch, error, capability, message):
    monkeypatch.setattr(library.kernels, "device_error", lambda index: error)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    assert re.search(message, library.device_problem.__wrapped__(0))
