"""Every way to install, through pip and its isolated build, on a copy of the project that has one small kernel."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.packaging, pytest.mark.skipif(sys.platform != "linux", reason="the library needs Linux")]

ROOT = Path(__file__).parents[2]
SOURCES = {"kernels/device.cu", "bindings/device.cpp"}
UNUSED = ".unused"  # hides any other source from the build, but not from an sdist
LIBRARY = "fastpatch/ops/libfastpatch.so"
USE = """
import json, sys, torch, fastpatch
from fastpatch.ops.core import library

model = fastpatch.patch_model(torch.nn.Sequential(torch.nn.LayerNorm(8)))
x = torch.randn(3, 8)
torch.testing.assert_close(model(x), torch.nn.functional.layer_norm(x, [8]))
report = fastpatch.patch_report(model)
assert len(report.patched) == 1
built_for = None if library.load_problem() else library.kernels.architectures()
modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "fastpatch"]
files = [module.__file__ for module in modules if hasattr(module, "__file__")]
print(json.dumps({"built for": built_for, "reason": report.backend_reason, "files": files}))
"""


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    monkeypatch.delenv("FASTPATCH_NO_CUDA", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture
def project(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    project = shutil.copytree(ROOT, tmp_path / "project", ignore=leftovers, symlinks=True)
    for name in files(project / "csrc", "*") - SOURCES:
        if name.endswith((".cu", ".cpp")):
            (project / "csrc" / name).rename(project / "csrc" / f"{name}{UNUSED}")
    return project


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


def files(folder, pattern):
    return {str(path.relative_to(folder)) for path in folder.rglob(pattern) if path.is_file()}


def contents(site):
    """The package's files. The library holds the names of nvcc's temporary files, so its bytes vary."""
    paths = {name: site / "fastpatch" / name for name in files(site / "fastpatch", "*")}
    return {
        name: b"sm_80" in path.read_bytes() if path.suffix == ".so" else path.read_bytes()
        for name, path in paths.items()
    }


def run(*command, fails=False, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert bool(result.returncode) == fails, result.stdout
    return result.stdout


def pip(action, *arguments, **options):
    return run(sys.executable, "-m", "pip", action, "--verbose", "--no-deps", *arguments, **options)


def install(site, *requirements, **options):
    return pip("install", "--upgrade", "--no-compile", "--target", site, *requirements, **options)


def compiled(log):
    return set(re.findall(r"fastpatch: compiling (\S+)", log))


def use(site, project):
    """Runs what was installed, with its source gone."""
    shutil.rmtree(project)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", USE], cwd=site.parent, env=environment, text=True)
    facts = json.loads(output)
    assert all(Path(file).is_relative_to(site) for file in facts["files"])
    return facts


def test_a_folder_builds_without_torch_and_other_copies_reuse_its_objects(project, site, tmp_path, cache_folder):
    log = install(site, ".", cwd=project)
    assert compiled(log) == {"device", "bindings"}
    assert len(files(cache_folder, "*.o")) == 2
    build_environment = " ".join(re.findall(r"Successfully installed (.*)", log))
    assert "setuptools" in build_environment
    assert "torch" not in build_environment

    (project / LIBRARY).write_bytes(b"left by an editable install")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, project)
    (sdist,) = tmp_path.glob("fastpatch-*.tar.gz")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2].removesuffix(UNUSED) for name in archive.getnames()}
        description = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO").read().decode()
    named = set(re.findall(r"\(`(\S+\.md)`\)", description))
    assert "docs/install.md" in named and named <= packed and not re.search(r"\]\((?!https:)", description)
    assert {f"csrc/{name}" for name in files(ROOT / "csrc", "*")} <= packed
    assert LIBRARY not in packed

    shutil.copy(ROOT / ".gitignore", project)
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Add the project"]):
        run(*git, *command)

    for name, source in [("from sdist", sdist), ("from git", f"git+{project.as_uri()}")]:
        assert not compiled(install(tmp_path / name, source))
        assert contents(tmp_path / name) == contents(site)
    assert use(site, project)["built for"] == "sm_80"


def test_a_portable_wheel_from_pypis_compiler_serves_any_python_and_the_oldest_tvm_ffi(
    project, site, tmp_path, monkeypatch, fake_program
):
    fake_program("nvidia-smi", "exit 9")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert re.search(r"fastpatch: using \S+/nvidia/cu13/bin/nvcc", pip("wheel", "--wheel-dir", tmp_path, project))
    (wheel,) = tmp_path.glob("fastpatch-*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {LIBRARY, *(name for name in files(project, "*") if re.match(r"fastpatch(_launcher)?/", name))}

    oldest = re.search(r"apache-tvm-ffi>=([\d.]+)", (project / "pyproject.toml").read_text())[1]
    install(site, wheel, f"apache-tvm-ffi=={oldest}")
    assert {"sm_75", "sm_80", "sm_90a", "compute_90"} <= set(use(site, project)["built for"].split())
    usage = run(site / "bin/fastpatch", "--help", cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert "{run,generate,inspect,verify,bench,doctor}" in usage
    hook = "import sys; print(type(sys.meta_path[0]).__name__)"
    command = site / "bin/fastpatch", "run", sys.executable, "-c", hook
    assert "_ModelingFinder" in run(*command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})


def test_opting_out_installs_the_pytorch_path_whatever_was_built_before(project, site, monkeypatch, fake_program):
    fake_program("nvidia-smi", "echo 8.6")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    assert " for sm_86 compute_86" in install(site, "--editable", project)
    assert (project / LIBRARY).exists()
    install(site, project)
    assert list(project.glob(f"build/*/{LIBRARY}"))

    monkeypatch.setenv("FASTPATCH_NO_CUDA", "1")
    assert "PyTorch path only, without CUDA kernels: FASTPATCH_NO_CUDA is set" in install(site, project)
    assert not files(site, "*.so")
    install(site.with_name("editable"), "--editable", project)
    assert not (project / LIBRARY).exists()
    assert "installed without its CUDA library" in use(site, project)["reason"]


def test_a_compile_error_fails_the_install(project, site):
    for name in SOURCES:
        (project / "csrc" / name).write_text("#error deliberately broken\n")
    assert "deliberately broken" in install(site, project, fails=True)
    assert not (site / "fastpatch").exists()
