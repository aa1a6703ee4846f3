"""Which objects a build reuses, with a script in place of nvcc, and how the cache holds up."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from buildtools.cache import ObjectCache, user_folder
from buildtools.compile import build_library
from buildtools.units import SLOWEST, find_units

pytestmark = pytest.mark.packaging

CSRC = Path(__file__).parents[2] / "csrc"
EVERYTHING = {"bindings", *(path.stem for path in CSRC.rglob("*.cu"))}
# An object is its command line. $DURING runs in the middle of each compile.
NVCC = """
for last; do :; done
case "$*" in
    --version) echo "release ${RELEASE:-13.0}" ;;
    --list-gpu-arch) echo compute_80 compute_90 ;;
    -E*) echo "#define __VERSION__ $HOST" ;;
    *" -c "*) echo "$*" >"$last"; eval "$DURING" ;;
    *) for name; do case $name in *.o) cat "$name" ;; esac; done >"$last" ;;
esac
"""


@pytest.fixture
def csrc(tmp_path):
    return shutil.copytree(CSRC, tmp_path / "csrc")


@pytest.fixture
def build(csrc, tmp_path, fake_program, monkeypatch, capsys):
    """Returns the names of the units that were compiled."""
    fake_program("nvcc", NVCC)
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setenv("MAX_JOBS", "1")

    def build(root=csrc):
        capsys.readouterr()
        build_library(root, tmp_path / "library.so")
        assert len((tmp_path / "library.so").read_text().splitlines()) == len(EVERYTHING)
        return set(re.findall(r"compiling (\w+)", capsys.readouterr().out))

    return build


def append(path):
    path.write_text(path.read_text() + "// changed\n")


def test_another_clone_compiles_only_what_differs(build, csrc):
    assert build() == EVERYTHING
    assert build(CSRC) == set()
    append(csrc / "kernels/norm/norm_row.cuh")
    assert build() == {"norm", "norm_backward"}
    append(csrc / "kernels/axis/axis.h")  # which the kernels reach through another header
    assert build() == {"reduce", "cumsum", "bindings"}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("TORCH_CUDA_ARCH_LIST", "8.0", EVERYTHING - {"bindings"}),
        ("TORCH_CUDA_ARCH_LIST", "Volta;9.0a", set()),
        ("RELEASE", "13.1", EVERYTHING),
        ("HOST", "another", EVERYTHING),
        ("NVCC_APPEND_FLAGS", "-lineinfo", EVERYTHING),
    ],
)
def test_a_setting_recompiles_what_it_affects(build, monkeypatch, name, value, expected):
    build()
    monkeypatch.setenv(name, value)
    assert build() == expected


def test_each_unit_gets_only_the_flags_that_it_needs():
    units = find_units(CSRC, ["sm_90a", "compute_90"], "0.1")
    assert tuple(unit.name for unit in units[: len(SLOWEST)]) == SLOWEST

    def given(flag):
        return {unit.name for unit in units if flag in " ".join(unit.flags)}

    assert given("FASTPATCH_ARCHITECTURES") == {"device"}
    assert given("FASTPATCH_HAS_SM90A") == {"attention"}
    on_wgmma = {"attention_wgmma", "attention_backward_wgmma", "grouped_products", "linear_persistent", "linear_split"}
    assert given("code=sm_90a") == on_wgmma | {"matvec_tiled", "tiled_products"}
    assert given("code=compute_90") == EVERYTHING - {"bindings"}


def test_a_compile_that_dies_leaves_no_entry_and_the_finished_ones_stay(build, monkeypatch):
    monkeypatch.setenv("DURING", 'case "$*" in *attention_wgmma.cu*) kill -KILL $$ ;; esac')
    with pytest.raises(subprocess.CalledProcessError):
        build()
    monkeypatch.delenv("DURING")
    again = build()
    assert "attention_wgmma" in again and "norm_backward" not in again


def test_a_file_that_changes_during_its_compile_is_not_kept(build, csrc, monkeypatch):
    monkeypatch.setenv("DURING", f'case "$*" in *sample.cu*) echo >>{csrc}/kernels/sampling/sample.cu ;; esac')
    build()
    monkeypatch.delenv("DURING")
    assert build(CSRC) == {"sample"}


def test_a_cache_that_cannot_be_written_does_not_fail_the_build(build, cache_folder):
    cache_folder.parent.write_text("a file where the folder should be")
    assert build() == build() == EVERYTHING


def test_a_bad_job_count_is_explained(build, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "0")
    with pytest.raises(ValueError, match=r"MAX_JOBS: expected .* got '0'"):
        build()


def test_the_least_recently_used_are_evicted(tmp_path, cache_folder):
    cache, source = ObjectCache(cache_folder, max_bytes=250), tmp_path / "source"
    source.write_bytes(bytes(100))
    for age, key in enumerate("abc"):
        cache.store(key, source)
        os.utime(cache_folder / f"{key}.o", (1000 + age, 1000 + age))
    for name in ("killed.unfinished", "not ours"):
        os.utime(shutil.copy(source, cache_folder / name), (0, 0))
    assert cache.fetch("a", tmp_path / "copy")
    cache.trim()
    assert {path.name for path in cache_folder.iterdir()} == {"a.o", "c.o", "not ours"}


def test_builds_that_share_and_evict_an_entry_see_it_whole_or_not_at_all(tmp_path, cache_folder):
    content = os.urandom(2**20)
    (tmp_path / "source").write_bytes(content)

    def use(index):
        cache, copy = ObjectCache(cache_folder, max_bytes=0), tmp_path / f"copy{index}"
        cache.store("key", tmp_path / "source")
        found = copy.read_bytes() == content if cache.fetch("key", copy) else None
        if index % 8 == 7:
            cache.trim()
        return found

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(use, range(32))) - {None} == {True}


def test_the_folder_follows_xdg(monkeypatch):
    monkeypatch.delenv("FASTPATCH_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/me")
    for value, base in [("/fast", "/fast"), ("", "/home/me/.cache"), ("relative", "/home/me/.cache")]:
        monkeypatch.setenv("XDG_CACHE_HOME", value)
        assert user_folder() == Path(base, "fastpatch/objects")
